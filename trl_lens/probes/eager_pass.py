"""Looks inside a compiled model, whose own passes cannot be watched without changing its graph."""

from collections.abc import Iterator

import torch

from trl_lens.probes.passes import as_trained, gradients_of
from trl_lens.probes.probe import Probe, Request
from trl_lens.probes.time_budget import Job
from trl_lens.schema.frames import Frame
from trl_lens.schema.tables import RESIDUALS
from trl_lens.training.step import Step


class EagerPass(Probe):
    """Replays a sampled step without compilation, for the measurements of the blocks."""

    name = RESIDUALS.name
    runs_before_update = True
    _has_run = False

    def request(self, step: Step) -> Request | None:
        return Request(Job.TRACING, can_wait=self._has_run) if step.sampled else None

    def run(self, step: Step, job: Job) -> Iterator[Frame]:
        self._has_run = True
        with (
            as_trained(step, self.weights) as losses,
            self.context.measuring_blocks(step),
            torch.enable_grad(),
        ):
            for _, loss in losses:
                gradients_of(loss().mean(), self.weights)
        return iter(())
