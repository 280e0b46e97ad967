"""Keeps `report.html` in the run's folder up to date."""

from collections.abc import Sequence
from pathlib import Path

from trl_lens.report.own_run import read_own_run
from trl_lens.report.page import write_report
from trl_lens.schema.frames import Frame

REPORT = "report.html"


class ReportSink:
    name = "report"

    def __init__(self, folder: Path, run_id: str) -> None:
        self._folder = folder
        self._run_id = run_id

    def write(self, frames: Sequence[Frame]) -> None:
        """Nothing to do: the report is made from the events on disk."""

    def publish(self, step: int) -> None:
        write_report(read_own_run(self._folder, self._run_id), self._folder / REPORT)

    def close(self) -> None:
        """Nothing to do: the end of a run is published like any other step."""
