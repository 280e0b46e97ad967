"""Replays a bad step before the optimiser moves, and says what became of it."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.optim import Optimizer

from trl_lens.anatomy.hooks import Hooks
from trl_lens.diagnosis.spikes import PAST_STEPS, is_spike
from trl_lens.numerics.tensors import norms
from trl_lens.probes.activations import Activations
from trl_lens.probes.budgets import Job
from trl_lens.probes.incidents.identity import fingerprint, tensors_of, worst_rows
from trl_lens.probes.incidents.trail import Follower, Trail
from trl_lens.probes.isolation import RandomState, undisturbed
from trl_lens.probes.probe import MicroBatch, NotMeasuredError, Probe, Step, Subject
from trl_lens.schema.frames import is_missing
from trl_lens.schema.tables import INCIDENTS

# A replay costs a few steps. The wait before the next one of a kind doubles, up to this.
_LONGEST_WAIT = 512
_MOST_CHARACTERS = 2000


@dataclass
class _Pace:
    next_step: int = 0
    wait: int = 4

    def allows(self, step: int) -> bool:
        if step < self.next_step:
            return False
        self.next_step, self.wait = step + self.wait, min(2 * self.wait, _LONGEST_WAIT)
        return True


class Incidents(Probe):
    """On a healthy step it only keeps the random state, and does not wait for the device."""

    name = INCIDENTS.name

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._devices = {parameter.device for parameter in self.weights.parameters}
        self._randomness = RandomState(self._devices)
        self._norms: deque[float] = deque(maxlen=PAST_STEPS)
        self._paces: dict[tuple[bool, bool], _Pace] = defaultdict(_Pace)
        self._row: dict[str, Any] = {}
        self._poisoned = False
        self._hooks = Hooks()

    def before_step(self, step: Step) -> None:
        self._randomness = RandomState(self._devices)

    def after_backward(self, step: Step) -> None:
        each = step.grad_norms[~is_missing(step.grad_norms)]
        norm = float(np.linalg.norm(each.astype(np.float64)))
        finite = math.isfinite(norm) and math.isfinite(step.loss)
        spiked = is_spike(norm, list(self._norms))
        self._norms.append(norm)
        if self._poisoned or (finite and not spiked):
            return
        self._row = {"kind": "spike" if finite else "non-finite"}
        if not finite and (broken := self._first_broken()):
            self._row |= {"phase": "update", "module": broken.rpartition(".")[0]}
            return
        if not math.isfinite(norm) and self.subject.settings.stop_on_critical:
            self._hooks.before_update(self.subject.optimizer, self._withhold)
        batches = step.backward.micro_batches
        if len(batches) == 1:
            self._row |= self._identity(batches, 0, [])
        # The steps that a loss scaler skips must not use up the replay of a bad loss.
        if self._paces[math.isfinite(norm), math.isfinite(step.loss)].allows(step.number):
            with self.subject.time.spending(Job.UNPACED):
                self._replay(step)

    def after_step(self, step: Step) -> None:
        self._hooks.remove()
        row, self._row = self._row, {}
        if row.get("kind") == "non-finite":
            self._poisoned = bool(self._first_broken())
            row.setdefault("outcome", "poisoned" if self._poisoned else "survived")
        if row:
            step.emit(INCIDENTS.at(step.number, **row))

    def unhook(self) -> None:
        self._hooks.remove()

    def _first_broken(self) -> str:
        finite = norms([p.detach() for p in self.weights.parameters]).isfinite().tolist()
        return next(
            (name for name, ok in zip(self.weights.names, finite, strict=True) if not ok), ""
        )

    def _withhold(self, optimizer: Optimizer, *_: object) -> None:
        """The run is about to be stopped, so leave it the weights that were still good."""
        # A loss scaler tells a fused optimiser this way to skip the step.
        if getattr(optimizer, "found_inf", None) is None:
            optimizer.zero_grad(set_to_none=True)
            self._row["outcome"] = "withheld"

    def _replay(self, step: Step) -> None:
        try:
            trails = self._trails(step)
        except RuntimeError as error:  # Out of memory, or reentrant checkpointing.
            reason = str(error).partition("\n")[0]
            raise NotMeasuredError(f"The step could not be replayed: {reason}") from error
        index = max(range(len(trails)), key=lambda i: (bool(trails[i].phase), trails[i].grad_norm))
        worst = trails[index]
        self._row |= {"phase": worst.phase, "module": worst.module}
        self._row |= self._identity(step.backward.micro_batches, index, worst_rows(worst.by_row))

    def _trails(self, step: Step) -> list[Trail]:
        """Run the micro-batches as they ran: in training mode, from the same random state."""
        anatomy, backward = self.weights.anatomy, step.backward
        if not backward.micro_batches:
            raise NotMeasuredError("The step's batch is not known, so it cannot be replayed.")
        # A sampled step has had its heads measured already.
        stand_in = Step(step.number, bool(anatomy.blocks) and not step.sampled, False)
        stand_in.backward = backward
        activations = Activations(self.subject)
        modes = [(module, module.training) for module in anatomy.model.modules()]
        with undisturbed(anatomy.model):
            for module, training in modes:
                module.training = training
            self._randomness.restore()
            try:
                activations.before_step(stand_in)
                trails = [
                    self._trail(batch, backward.loss_scale) for batch in backward.micro_batches
                ]
                activations.after_backward(stand_in)
            finally:
                activations.unhook()
        step.frames += stand_in.frames
        return trails

    def _trail(self, batch: MicroBatch, loss_scale: float) -> Trail:
        if isinstance(batch.as_trained, str):
            raise NotMeasuredError(batch.as_trained)
        rows = next(map(len, tensors_of(batch.contents)), 0)
        trainable = [p for p in self.weights.parameters if p.requires_grad]
        with batch.as_trained() as objective:
            follower = Follower(self.weights.anatomy, rows)
            return follower.follow(lambda: loss_scale * objective.loss(), trainable)

    def _identity(
        self, batches: Sequence[MicroBatch], index: int, rows: list[int]
    ) -> dict[str, Any]:
        batch = batches[index]
        text = None
        if self.subject.settings.keep_text and batch.text_of:
            text = batch.text_of(rows)[:_MOST_CHARACTERS]
        return {
            "epoch": batch.epoch,
            "micro_batch": index,
            "fingerprint": fingerprint(batch.contents),
            "worst_rows": " ".join(map(str, rows)),
            "text": text,
        }
