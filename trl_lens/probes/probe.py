"""What a probe is, and what it is given."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from trl_lens.probes.budgets import CopyBudget, TimeBudget
from trl_lens.probes.weights import Weights
from trl_lens.ranks.pool import Pool
from trl_lens.schema.frames import MISSING, Floats, Frame
from trl_lens.schema.tables import NOT_MEASURED
from trl_lens.settings import Settings

T = TypeVar("T")

Loss = Callable[[], Tensor]
"""Computes a loss on a fixed batch, at whatever weights the model has."""


@dataclass(frozen=True)
class Objective:
    loss: Loss
    terms: Callable[[], Mapping[str, Loss]] = dict
    """The named parts that add up to the loss, if it has any."""
    weight: float = 1.0
    """How much this rank's batch counts against the others'."""


Replay = Callable[[], AbstractContextManager[Objective]]
"""Opens an objective, and on leaving undoes whatever computing it did to the trainer."""


class NotMeasuredError(Exception):
    """A measurement cannot be made now. The message is the reason, for `not_measured`."""


@dataclass(frozen=True)
class Subject:
    """What stays the same from step to step."""

    weights: Weights
    optimizer: Optimizer
    settings: Settings
    time: TimeBudget
    copies: CopyBudget
    pool: Pool
    warmup_steps: int = 0
    compiled: bool = False
    checkpoint: Path | None = None
    """The folder that a resumed run goes on from."""
    earlier_norms: Sequence[float] = ()
    """The whole gradient's, in the steps before that."""


@dataclass(frozen=True)
class MicroBatch:
    """One pass of a step. A text in place of a replay says why there is none."""

    contents: object
    alone: Replay | str
    """The mean loss over this batch, as if it were a step by itself."""
    as_trained: Replay | str
    """Its part of the step's loss, at the precision and the scale that training used."""
    epoch: float | None = None
    text_of: Callable[[list[int]], str] | None = None
    """The text of some rows, or of all if none is named."""


@dataclass(frozen=True)
class Backward:
    """What the training loop knows once a step's gradients are complete."""

    loss: Tensor
    """This rank's. It is empty on a stage of a pipeline that has none."""
    replay: Replay | str
    """This step's batch, or why it cannot be replayed."""
    probe_replay: Replay | str
    """The batch for surfaces, or why there is none."""
    tokens: Mapping[str, Tensor] = field(default_factory=dict)
    """Counts for the `machine` and `supervision` tables, by column."""
    policy: Mapping[str, float] = field(default_factory=dict)
    """Figures for the `policy` table, by column."""
    loss_scale: float = 1.0
    """What the loss was multiplied by before the backward pass."""
    gradient_scale: float = 1.0
    """What the parameters' gradients are still multiplied by."""
    micro_batches: Sequence[MicroBatch] = ()
    preferences: Mapping[str, float] = field(default_factory=dict)
    """Figures for the `preferences` table, by column."""


@dataclass
class Step:
    """One optimiser step. Probes run in order, and leave here what later ones need."""

    number: int
    sampled: bool
    next_is_sampled: bool
    frames: list[Frame]
    """On their way out. Steps share the list, since pooled figures may come a step late."""
    backward: Backward = field(init=False)
    due: set[str] = field(default_factory=set)
    """The probes that all ranks will `run`, by name."""
    wants_surface: bool = False
    """Whether the user has ordered one."""
    rates: list[float] = field(default_factory=list)
    """The learning rate of each of the optimiser's groups."""
    grad_norms: Floats = field(default_factory=lambda: np.empty(0))
    tokens: dict[str, float] = field(default_factory=dict)
    loss: float = MISSING
    update_ratio: float = MISSING
    hook_seconds: float = 0.0
    """The lens's time inside the forward and backward passes."""
    waited_seconds: float = 0.0
    """Time in the lens that was training's: waiting for the device to finish the backward pass."""

    @property
    def has_backward(self) -> bool:
        return hasattr(self, "backward")

    def emit(self, frame: Frame) -> None:
        self.frames.append(frame)

    def gap(self, what: str, reason: str) -> None:
        """Say why `what`, a table or a `table.column`, was not measured."""
        self.emit(NOT_MEASURED.at(self.number, what=what, reason=reason))

    def gap_in(self, places: Sequence[str], what: str, reason: str) -> None:
        """A gap that has the same reason in each of `places`, if there are any."""
        if places:
            others = f" and {len(places) - 1} more" if len(places) > 1 else ""
            self.gap(what, f"{places[0]}{others}: {reason}.")


class Probe:
    """One measurement. A probe that raises anything but `NotMeasuredError` is dropped.

    Every rank has one. Only `run` and `finish` may send messages or replay a batch: the other
    phases work on the rank's own tensors, and `pool` what they find.
    """

    name: ClassVar[str]
    """What is lost without it, for `not_measured`."""
    runs_before_update: ClassVar[bool] = False
    """Whether `run` follows `after_backward`, and not `after_step`."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.weights = subject.weights

    def pool(self, share: T, combine: Callable[[list[T]], None]) -> None:
        """Have `combine` called with each rank's `share`, by the next `after_backward`."""
        self.subject.pool.add(self.name, share, combine)

    def before_step(self, step: Step) -> None:
        """Before the step's first forward pass."""

    def measure(self, step: Step) -> None:
        """The gradients are complete, and not yet clipped."""

    def is_due(self, step: Step) -> bool:
        """Whether to `run` in this step. The first rank's answer holds for all."""
        return False

    def after_backward(self, step: Step) -> None:
        """As `measure`, but the step now has the whole run's loss and norms."""

    def after_step(self, step: Step) -> None:
        """The weights have moved, and the gradients may be gone."""

    def run(self, step: Step) -> None:
        """Work that all ranks do together."""

    def save(self, checkpoint: Path) -> None:
        """Leave what a resumed run would need. Only the first rank is asked."""

    def finish(self, step: Step) -> None:
        """Training ended well, and `step` was its last."""

    def unhook(self) -> None:
        """Take off any hook. Always called, whatever went wrong."""
