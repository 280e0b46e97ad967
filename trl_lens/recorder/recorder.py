"""Records one start of a run, a step at a time."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from trl_lens.numerics.tensors import device_of
from trl_lens.probes.budgets import Job, TimeBudget
from trl_lens.probes.machine import machine_frame
from trl_lens.probes.probe import Backward, Step
from trl_lens.ranks.group import Ranks
from trl_lens.recorder.crew import Crew
from trl_lens.recorder.obstacles import NO_BLOCKS
from trl_lens.recorder.outlet import Outlet, logger
from trl_lens.recorder.rounds import Rounds
from trl_lens.recorder.setup import Setup
from trl_lens.recorder.steering import Steering
from trl_lens.recorder.survey import describe_blocks, survey, with_first_settings
from trl_lens.recorder.termination import Termination
from trl_lens.schema.tables import EVENTS, MACHINE, METRICS, RESIDUALS, SETTINGS, SURFACE
from trl_lens.settings import SettingError
from trl_lens.sinks import sink_openers

_STEPS_BETWEEN_PUBLISHING = 1000


def open_recorder(describe: Callable[[], Setup]) -> "Recorder | None":
    """Every rank must call this. Only a `SettingError` is raised."""
    ranks = Ranks()
    try:
        ranks = Ranks.connect()
        return Recorder(with_first_settings(describe(), ranks), ranks)
    except Exception as error:
        ranks.close()
        if isinstance(error, SettingError):
            raise
        logger.warning("trl-lens: could not start (%r). Training goes on.", error)
        return None


class Recorder:
    """Call `before_step`, `after_backward` and `after_step` for each step, then `close`.

    Every rank has one, and the first writes. Nothing but the constructor raises.
    """

    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        settings = self.settings = setup.settings
        anatomy, census = survey(setup, ranks)
        self._published_at = self.steps_done = setup.start.resumed_from
        self._ranks, self._device = ranks, device_of(setup.model)
        self.outlet = Outlet(self.steps_done, speaks=ranks.index == 0)
        self.rounds: Rounds | None = None
        if self.outlet.speaks:
            self._open_sinks(setup)
        if blocks := describe_blocks(anatomy, ranks, self.steps_done):
            self.outlet.write([blocks])
        else:
            self.outlet.warn(RESIDUALS.name, NO_BLOCKS)
        norms: list[float] = self.rounds.recent_norms() if self.rounds else []
        setup = replace(setup, earlier_norms=ranks.gather(norms, "earlier norms")[0])
        self._time = TimeBudget(settings.time_budget)
        self._crew = Crew(setup, anatomy, census, self._time, self.outlet)
        self.steering = Steering(setup, ranks, self.outlet)
        self._step: Step | None = None
        self._awaits_backward = False
        self._last_step: Step | None = None
        self._lens_seconds = 0.0
        self._overrun = False
        self._termination = Termination(self._terminated) if self.outlet.speaks else None
        self.event("started")
        self.restart_clock()

    def before_step(self) -> None:
        number = self.outlet.step = self.steps_done + 1
        samples_at = self.steering.settings.samples_at
        self._step = Step(number, samples_at(number), samples_at(number + 1), self._crew.frames)
        self._awaits_backward = True
        with self._working():
            self._crew.before_step(self._step)

    def after_backward(self, describe: Callable[[], Backward] | None) -> None:
        """`describe` is called here, so that its failures and its time are the lens's."""
        if (step := self._step) is None or not self._awaits_backward:
            return
        self._awaits_backward = False
        with self._working():
            with self.outlet.containing("steps"):
                if describe:
                    step.backward = describe()
            self._crew.after_backward(step)

    def after_step(self) -> None:
        self.after_backward(None)
        step, self._step = self._step, None
        if step is None:
            return
        self.steps_done = step.number
        with self._working():
            self.steering.take_orders(step)
            if not self._crew.after_step(step):
                return
            self._last_step = step
            overdue = step.number - self._published_at >= _STEPS_BETWEEN_PUBLISHING
            wanted = (SURFACE.name in step.due or overdue) and self._time.allows(Job.PUBLISHING)
            if wanted or step.wants_surface or self.settings.plots_at(step.number):
                self._published_at = step.number
                with self._time.spending(Job.PUBLISHING):
                    self.outlet.publish()
        self._count_time(step)
        if self.rounds:
            with self._working():
                self.rounds.examine()

    def reason_to_stop(self, own: str | None = None) -> str | None:
        """The first critical finding, or else any rank's `own` reason. Every rank must ask."""
        if self.rounds and (finding := self.rounds.critical):
            own = f"{finding.rule}: {finding.message}"
        with self.outlet.containing("stop_on_critical"):
            return next(filter(None, self._ranks.gather(own, "stopping")), None)
        return None

    def log(self, metrics: Mapping[str, float]) -> None:
        """Copy in the trainer's own figures."""
        frame = METRICS.at(self.steps_done, name=list(metrics), value=list(metrics.values()))
        self.outlet.write([frame])

    def event(self, kind: str, detail: str = "") -> None:
        self.outlet.write([EVENTS.at(self.steps_done, kind=kind, detail=detail, time=time.time())])

    def checkpointed(self, folder: Path) -> None:
        self.event("checkpoint", str(folder))
        if self.outlet.speaks and folder.is_dir():
            with self._working():
                self._crew.save(folder)

    def restart_clock(self) -> None:
        """Leave the time since the last step, an evaluation say, out of the next step's."""
        self._step_began = time.perf_counter() - self._lens_seconds

    def close(self, error: BaseException | None = None, *, probes: bool = True) -> None:
        """End the run, with the closing `probes` unless it ended in `error`."""
        self.outlet.step = self.steps_done
        with self.outlet.containing("control"):
            self.steering.close()
        self._crew.unhook()
        try:
            if error is not None:
                self.event("failed", f"{type(error).__name__}: {error}")
                return
            started = time.perf_counter()
            if probes and self._last_step is not None:
                self._crew.finish(self._last_step)
            seconds = time.perf_counter() - started
            self.event("finished", f"The closing probes took {seconds:.1f} s.")
        finally:
            self._crew.close()
            if self.rounds:
                self.rounds.conclude()
            self.outlet.publish()
            self.outlet.close()
            if self._termination:
                self._termination.remove()

    def _terminated(self, is_fatal: bool) -> None:
        self.event("failed" if is_fatal else "signal", "SIGTERM")

    def _open_sinks(self, setup: Setup) -> None:
        openers = sink_openers(setup.folder, setup.start, setup.mirror_metrics)
        for name, open_sink in openers.items():
            with self.outlet.containing(name):
                self.outlet.add(open_sink())
        self.rounds = Rounds(self.outlet, setup.folder, setup.start)
        own = {f"lens.{name}": value for name, value in setup.settings.model_dump().items()}
        described = {**setup.description, **own}
        frame = SETTINGS.at(self.steps_done, name=list(described), value=list(described.values()))
        self.outlet.write([frame])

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
        if not self._overrun and (reason := self._time.overrun()):
            self._overrun = True
            self.outlet.warn("time_budget", reason)
        with self._working(), self.outlet.containing(MACHINE.name):
            self.outlet.write([machine_frame(step, self._device, training, lens)])
