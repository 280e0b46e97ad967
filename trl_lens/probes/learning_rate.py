"""The loss along the recent direction of travel, which says whether the learning rate suits."""

import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from trl_lens.probes.budgets import Job
from trl_lens.probes.probe import Probe, ProbeContext, Request
from trl_lens.probes.replay import replaying
from trl_lens.schema.frames import Frame
from trl_lens.schema.tables import RATE_PROBE, WHOLE_MODEL
from trl_lens.training.step import NotMeasuredError, Step
from trl_lens.training.weights import Weights

_WINDOW = 10
_FIRST_STEP = 20
_UNPACED_PROBES = 4

_MULTIPLES = (-1, -0.5, 0, 0.5, 1, 2, 4, 8, 16, 32)
_GROUP_MULTIPLES = (-0.5, 0, 0.5, 2, 8)
_MOST_GROUPS_OF_BLOCKS = 3


class LearningRateProbe(Probe):
    """Evaluates `loss(w + k D)`, where `D` is the displacement of the last ten steps.

    It runs before the optimiser does, on the step's own batch, which those steps have not seen.
    The first probe is at step 20, or ten steps after warm-up, and each gap is twice the last.
    """

    name = RATE_PROBE.name
    runs_before_update = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._fits = bool(context.copies.claim(1, 1))
        self._anchor: Tensor | None = None
        self._first = max(_FIRST_STEP, context.setup.warmup_steps + _WINDOW + 1)

    def prepare(self, step: Step) -> None:
        if self._ordinal(step.number + _WINDOW):
            if isinstance(step.batch.replay, str):
                raise NotMeasuredError(step.batch.replay)
            if not self._fits:
                raise NotMeasuredError(f"It needs room: {self.context.copies.shortage(1)}.")
            self._anchor = self.weights.flatten(self.weights.values(), wait=False)

    def request(self, step: Step) -> Request | None:
        if self._anchor is None or not (ordinal := self._ordinal(step.number)):
            return None
        return Request(Job.UNPACED if ordinal <= _UNPACED_PROBES else Job.FIXED)

    def run(self, step: Step, job: Job) -> Iterator[Frame]:
        anchor, self._anchor = self._anchor, None
        assert anchor is not None
        travel = self.weights.split(anchor)
        for piece, value in zip(travel, self.weights.values(), strict=True):
            piece.neg_().add_(value.cpu())
        rows = []
        with replaying(self.weights, step.batch.replay, "learning-rate probe") as replay:
            started = time.perf_counter()
            here = replay.loss()
            for group, members in _groups(self.weights).items():
                direction = [d if i in members else torch.zeros(()) for i, d in enumerate(travel)]
                multiples = _MULTIPLES if group == WHOLE_MODEL else _GROUP_MULTIPLES
                rows += [(group, k, replay.loss((k, direction)) if k else here) for k in multiples]
            each = (time.perf_counter() - started) / replay.evaluations
        self.context.time.expect(each, Job.OBJECTIVES, Job.TRACING, Job.PUBLISHING)
        groups, ks, losses = zip(*rows, strict=True)
        yield RATE_PROBE.at(step.number, group=groups, k=ks, loss=losses)

    def _ordinal(self, step: int) -> int:
        """Which probe falls on `step`, counted from 1, or 0."""
        multiple, rest = divmod(step - self._first + _FIRST_STEP, _FIRST_STEP)
        return (
            multiple.bit_length() if multiple > 0 and not rest and multiple.bit_count() == 1 else 0
        )


def _groups(weights: Weights) -> dict[str, set[int]]:
    """The whole model; runs of neighbouring blocks; and what lies outside the blocks."""
    groups = {WHOLE_MODEL: set(weights.blocks)}
    towers: dict[str, list[str]] = {}
    for block in weights.anatomy.blocks:
        if block.name in groups[WHOLE_MODEL]:
            towers.setdefault(block.tower, []).append(block.name)
    for blocks in towers.values():
        parts = min(len(blocks), max(1, _MOST_GROUPS_OF_BLOCKS // len(towers)))
        for part in np.array_split(blocks, parts):
            groups[" to ".join(dict.fromkeys([part[0], part[-1]]))] = set(part)
    groups["outside the blocks"] = {""}
    members = {
        group: {index for index, block in enumerate(weights.blocks) if block in blocks}
        for group, blocks in groups.items()
    }
    whole = members[WHOLE_MODEL]
    return {g: m for g, m in members.items() if g == WHOLE_MODEL or (m and m != whole)}
