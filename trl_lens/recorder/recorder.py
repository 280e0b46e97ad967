"""Records one start of a run, a step at a time."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from trl_lens.anatomy.anatomy import Anatomy
from trl_lens.probes.budgets import Job, TimeBudget
from trl_lens.probes.machine import machine_frame
from trl_lens.probes.probe import Backward, Step
from trl_lens.recorder.crew import Crew
from trl_lens.recorder.outlet import Outlet
from trl_lens.recorder.rounds import Rounds
from trl_lens.recorder.setup import Setup
from trl_lens.recorder.steering import Steering
from trl_lens.schema.tables import EVENTS, MACHINE, METRICS, SETTINGS, SURFACE
from trl_lens.sinks import sink_openers

_STEPS_BETWEEN_PUBLISHING = 1000


class Recorder:
    """Call `before_step`, `after_backward` and `after_step` for each step, then `close`.

    Only the constructor raises, and only a `SettingError`.
    """

    def __init__(self, setup: Setup) -> None:
        settings = self._settings = setup.settings
        anatomy = Anatomy(setup.model, settings.blocks)
        self.outlet = Outlet()
        self.outlet.step = self._published_at = self.steps_done = setup.start.resumed_from
        for name, open_sink in sink_openers(
            setup.folder, setup.start, setup.mirror_metrics
        ).items():
            with self.outlet.containing(name):
                self.outlet.add(open_sink())
        self.rounds = Rounds(self.outlet)
        own = {f"lens.{name}": value for name, value in settings.model_dump().items()}
        described = {**setup.description, **own}
        self.outlet.write(
            [SETTINGS.at(self.steps_done, name=list(described), value=list(described.values()))]
            + [anatomy.describe(self.steps_done)] * bool(anatomy.blocks)
        )
        self._time = TimeBudget(settings.time_budget)
        self._crew = Crew(setup, anatomy, self._time, self.outlet)
        self.steering = Steering(setup, self.outlet)
        self._step: Step | None = None
        self._last_step: Step | None = None
        self._lens_seconds = 0.0
        self.event("started")
        self.restart_clock()

    def before_step(self) -> None:
        number = self.outlet.step = self.steps_done + 1
        samples_at = self.steering.settings.samples_at
        self._step = Step(number, samples_at(number), samples_at(number + 1))
        with self._working():
            self._crew.call(lambda probe: probe.before_step, self._step)

    def after_backward(self, describe: Callable[[], Backward]) -> None:
        """`describe` is called here, so that its failures and its time are the lens's."""
        if (step := self._step) is None or step.has_backward:
            return
        with self._working(), self.outlet.containing("steps"):
            step.backward = describe()
            self._crew.follow_unfreezing(step)
            self._crew.call(lambda probe: probe.after_backward, step)

    def after_step(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        self.steps_done = step.number
        with self._working():
            self.steering.take_orders(step)
        if not step.has_backward:
            self._crew.unhook()
            self.outlet.warn("steps", "A step ended without a backward pass that the lens saw.")
            return
        self._last_step = step
        with self._working():
            drew_surface = SURFACE.name in self._crew.call(lambda probe: probe.after_step, step)
            overdue = step.number - self._published_at >= _STEPS_BETWEEN_PUBLISHING
            wanted = (drew_surface or overdue) and self._time.allows(Job.PUBLISHING)
            if wanted or step.wants_surface or self._settings.plots_at(step.number):
                self._published_at = step.number
                with self._time.spending(Job.PUBLISHING):
                    self.outlet.publish()
        self._count_time(step)
        with self._working():
            self.rounds.examine()

    def log(self, metrics: Mapping[str, float]) -> None:
        """Copy in the trainer's own figures."""
        frame = METRICS.at(self.steps_done, name=list(metrics), value=list(metrics.values()))
        self.outlet.write([frame])

    def event(self, kind: str, detail: str = "") -> None:
        self.outlet.write([EVENTS.at(self.steps_done, kind=kind, detail=detail, time=time.time())])

    def restart_clock(self) -> None:
        """Leave the time since the last step, an evaluation say, out of the next step's."""
        self._step_began = time.perf_counter()

    def close(self, error: BaseException | None = None) -> None:
        """End the run. The closing probes are skipped if it ended in `error`."""
        self.outlet.step = self.steps_done
        self.steering.close()
        self._crew.unhook()
        try:
            if error is not None:
                self.event("failed", f"{type(error).__name__}: {error}")
                return
            started = time.perf_counter()
            if self._last_step is not None:
                self._crew.call(lambda probe: probe.finish, self._last_step)
            seconds = time.perf_counter() - started
            self.event("finished", f"The closing probes took {seconds:.1f} s.")
        finally:
            self._crew.close()
            self.rounds.conclude()
            self.outlet.publish()
            self.outlet.close()

    @contextmanager
    def _working(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._lens_seconds += time.perf_counter() - started

    def _count_time(self, step: Step) -> None:
        ended = time.perf_counter()
        lens = self._lens_seconds + step.hook_seconds - step.waited_seconds
        training = ended - self._step_began - lens
        self._time.count_step(training, lens)
        self._step_began, self._lens_seconds = ended, 0.0
        with self._working(), self.outlet.containing(MACHINE.name):
            self.outlet.write([machine_frame(step, training, lens)])
