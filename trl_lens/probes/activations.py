"""Watches the sampled steps' passes on behalf of the residual, head and expert tallies."""

from typing import Protocol

from trl_lens.anatomy.anatomy import Anatomy
from trl_lens.anatomy.hooks import Hooks
from trl_lens.anatomy.taps import BlockPass
from trl_lens.anatomy.tracer import Tracer
from trl_lens.probes.experts import ExpertTally
from trl_lens.probes.heads import HeadTally
from trl_lens.probes.probe import Probe, Step, Subject
from trl_lens.probes.residuals import ResidualTally
from trl_lens.schema.tables import RESIDUALS


class Tally(Protocol):
    """Adds up one step's passes."""

    def observe(self, seen: BlockPass) -> None: ...

    def emit(self, step: Step, anatomy: Anatomy) -> None: ...


class Activations(Probe):
    name = RESIDUALS.name

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._tracer = Tracer(self.weights.anatomy, self._observe)
        self._hooks: Hooks | None = None
        self._tallies: list[Tally] = []

    def before_step(self, step: Step) -> None:
        if step.sampled:
            self._tallies = [ResidualTally(), HeadTally(), ExpertTally()]
            self._hooks = self._tracer.attach()

    def after_backward(self, step: Step) -> None:
        hooks, self._hooks = self._hooks, None
        tallies, self._tallies = self._tallies, []
        if hooks is None:
            return
        self._tracer.detach()
        step.hook_seconds += hooks.seconds
        if hooks.error:
            raise hooks.error
        for tally in tallies:
            tally.emit(step, self.weights.anatomy)

    def unhook(self) -> None:
        self._hooks = None
        self._tracer.detach()

    def _observe(self, seen: BlockPass) -> None:
        for tally in self._tallies:
            tally.observe(seen)
