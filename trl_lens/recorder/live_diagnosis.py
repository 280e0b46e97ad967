"""Diagnosis during training."""

from collections.abc import Sequence
from pathlib import Path

from trl_lens.diagnosis.doctor import Doctor
from trl_lens.diagnosis.finding import Finding, Severity
from trl_lens.diagnosis.outlook import Outlook
from trl_lens.diagnosis.review import recall
from trl_lens.recorder.dispatcher import SinkDispatcher
from trl_lens.report.own_run import find_own_run
from trl_lens.runs.codec import Start
from trl_lens.schema.frames import Frame
from trl_lens.schema.tables import STEPS
from trl_lens.sinks import console

# The forecast is renewed each time that the run has grown by this share, and by this many steps.
_GROWTH, _LEAST_STEPS = 0.05, 10


class LiveDiagnosis:
    """A sink that shows the doctor every frame, and writes what it finds to the other sinks."""

    name = "findings"

    def __init__(self, dispatcher: SinkDispatcher, folder: Path, start: Start) -> None:
        self.doctor = Doctor()
        with dispatcher.containing("baselines"):
            if start.resumed_from and (earlier := find_own_run(folder, start.run_id)):
                self.doctor = recall(earlier, start.resumed_from)
        self.critical: Finding | None = None
        """The first critical finding."""
        self.outlook: Outlook | None = None
        """The newest."""
        self._dispatcher = dispatcher
        self._forecast_at = dispatcher.step
        dispatcher.add(self)

    def write(self, frames: Sequence[Frame]) -> None:
        self.doctor.take(frames)

    def publish(self, step: int) -> None:
        """Nothing to do: findings go out as they are made."""

    def close(self) -> None:
        """Nothing to do: `conclude` comes earlier, while the other sinks are open."""

    def recent_norms(self) -> list[float]:
        """The whole gradient's, in the last steps that the doctor knows of."""
        history = self.doctor.history
        if not history.has(STEPS):
            return []
        return [float(norm) for norm in history.recent(STEPS).column("grad_norm")[:, 0]]

    def examine(self) -> None:
        with self._dispatcher.containing(self.name):
            self._report(self.doctor.examine())
            step = self.doctor.history.step
            if step - self._forecast_at >= max(_LEAST_STEPS, _GROWTH * self._forecast_at):
                self._forecast_at, self.outlook = step, self.doctor.outlook()
                self._dispatcher.write([self.outlook.frame(step)])

    def conclude(self) -> None:
        with self._dispatcher.containing(self.name):
            self._report(self.doctor.examine(closing=True))
            diagnosis = self.doctor.diagnosis()
            if diagnosis.step and diagnosis.step != self._forecast_at:
                self._dispatcher.write([diagnosis.outlook.frame(diagnosis.step)])
            if diagnosis.step:
                console.summarise(diagnosis)

    def _report(self, findings: list[Finding]) -> None:
        self._dispatcher.write(finding.frame() for finding in findings)
        critical = (finding for finding in findings if finding.severity == Severity.CRITICAL)
        self.critical = self.critical or next(critical, None)
        for finding in findings:
            console.announce(finding)
