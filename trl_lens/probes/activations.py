"""Watches the sampled steps' passes on behalf of the residual, head and expert tallies."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch

from trl_lens.anatomy.hooks import Hooks
from trl_lens.anatomy.taps import BlockPass
from trl_lens.anatomy.tracer import Tracer
from trl_lens.probes.budgets import Job
from trl_lens.probes.experts import ExpertTally
from trl_lens.probes.heads import HeadTally
from trl_lens.probes.isolation import RandomState
from trl_lens.probes.passes import as_trained, gradients_of
from trl_lens.probes.probe import Probe, Step, Subject
from trl_lens.probes.residuals import ResidualTally
from trl_lens.probes.weights import Weights
from trl_lens.schema.tables import RESIDUALS


class Tally(Protocol):
    """Adds up one step's passes: first a rank's own, and then the ranks' shares."""

    def observe(self, seen: BlockPass) -> None: ...

    def share(self, step: Step, weights: Weights) -> Any: ...

    def emit(self, step: Step, weights: Weights, shares: list[Any]) -> None: ...


class Activations(Probe):
    """Hooks would change a compiled graph, so a compiled model's step is replayed eagerly."""

    name = RESIDUALS.name
    runs_before_update = True

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._tracer = Tracer(self.weights.anatomy, self._observe)
        self._hooks: Hooks | None = None
        self._tallies: list[Tally] = []
        self._randomness = RandomState(())
        self._has_replayed = False

    def before_step(self, step: Step) -> None:
        if step.sampled and self.subject.compiled:
            self._randomness = RandomState(p.device for p in self.weights.parameters)
        elif step.sampled:
            self._attach()

    def measure(self, step: Step) -> None:
        if self._hooks is not None:
            step.hook_seconds += self._hooks.seconds
            self._pool_tallies(step)

    def is_due(self, step: Step) -> bool:
        if not (step.sampled and self.subject.compiled):
            return False
        return not self._has_replayed or self.subject.time.allows(Job.TRACING)

    def run(self, step: Step) -> None:
        self._has_replayed = True
        with (
            self.subject.time.spending(Job.TRACING),
            as_trained(step, self.weights, self._randomness) as losses,
            self.watching(step),
            torch.enable_grad(),
        ):
            for _, loss in losses:
                gradients_of(loss().mean(), self.weights)

    @contextmanager
    def watching(self, step: Step) -> Iterator[None]:
        """Record a replay's passes as the step's. All ranks must take part."""
        self._attach()
        try:
            yield
            self._pool_tallies(step)
        finally:
            self.unhook()
        self.subject.pool.flush(self.name)

    def unhook(self) -> None:
        self._hooks, self._tallies = None, []
        self._tracer.detach()

    def _attach(self) -> None:
        self._tallies = [ResidualTally(), HeadTally(), ExpertTally()]
        self._hooks = self._tracer.attach()

    def _observe(self, seen: BlockPass) -> None:
        for tally in self._tallies:
            tally.observe(seen)

    def _pool_tallies(self, step: Step) -> None:
        hooks, tallies = self._hooks, self._tallies
        self.unhook()
        if hooks and hooks.error:
            raise hooks.error
        for tally in tallies:
            self.pool(tally.share(step, self.weights), partial(tally.emit, step, self.weights))
