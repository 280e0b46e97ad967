"""Panels in the W&B run that the user has started. The lens is a guest there."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from trl_lens.diagnosis.finding import Severity
from trl_lens.extras import require
from trl_lens.report.page import report_html
from trl_lens.schema import tables
from trl_lens.schema.frames import Frame
from trl_lens.sinks.events import headlines
from trl_lens.sinks.patience import patiently
from trl_lens.views.dashboard import Dashboard
from trl_lens.views.standalone import standalone_figures
from trl_lens.views.wire import Details

# The Trainer's own axis. Passing `step=` instead would make W&B drop rows, ours or the user's.
_STEP = "train/global_step"

_FINDING_COLUMNS = ["step", *tables.FINDINGS.columns]
_GAP_COLUMNS = ["step", *tables.NOT_MEASURED.columns]
_ALERT_LEVELS = {"warning": "WARN", "critical": "ERROR"}


class WandbSink:
    """Logs at most one row for a step, so that a loop that counts W&B's steps loses none."""

    name = "wandb"

    def __init__(self, dashboard: Callable[[], Dashboard]) -> None:
        self._plotly = require("plotly.graph_objects", extra="wandb", by="Drawing in W&B")
        self._wandb: Any = sys.modules["wandb"]
        self._run = self._wandb.run
        self._dashboard = dashboard
        self._row: dict[str, Any] = {}
        self._last_step: tuple[int, dict[str, float]] = 0, {}
        patiently(self._run.define_metric, _STEP)
        patiently(self._run.define_metric, "lens/*", step_metric=_STEP)

    def write(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            if frame.table == tables.FINDINGS.name:
                self._alert(frame)
            for step, figures in headlines(frame):
                # The panels hold every step. Its figures only ride on a row that is sent anyway.
                if frame.table != tables.STEPS.name:
                    self._add(step, figures)
                    continue
                if step != self._row.get(_STEP):
                    self._send()
                self._last_step = step, figures

    def publish(self, step: int) -> None:
        dashboard = self._dashboard()
        for name in dashboard.runs:
            details = dashboard.details(name)
            panels = {
                f"lens/{key}": self._wandb.Plotly(self._plotly.Figure(figure))
                for key, figure in standalone_figures(dashboard, name)
            }
            panels["lens/findings"] = self._table(_FINDING_COLUMNS, details.findings)
            panels["lens/not_measured"] = self._table(_GAP_COLUMNS, details.gaps)
            self._add(step, panels)
            patiently(self._run.summary.update, _summary(details))

    def close(self) -> None:
        dashboard = self._dashboard()
        for run in dashboard.runs.values():
            report = self._wandb.Html(report_html(dashboard).decode(), inject=False)
            self._add(self._row.get(_STEP, run.last_step), {"lens/report": report})
        self._send()

    def _add(self, step: int, entries: dict[str, Any]) -> None:
        if step != self._row.get(_STEP):
            self._send()
        self._row |= {_STEP: step, **entries}

    def _send(self) -> None:
        row, self._row = self._row, {}
        if row:
            step, figures = self._last_step
            patiently(self._run.log, row | figures if step == row[_STEP] else row)

    def _table(self, columns: list[str], rows: Sequence[object]) -> Any:
        data = [[getattr(row, column) for column in columns] for row in rows]
        return self._wandb.Table(columns=columns, data=data)

    def _alert(self, frame: Frame) -> None:
        for row in range(frame.rows):
            finding = {column: entries[row] for column, entries in frame.labels.items()}
            if level := _ALERT_LEVELS.get(finding["severity"]):
                words = (finding.get(column) for column in ("message", "evidence", "fix"))
                title = f"{finding['rule']} at step {frame.steps[0]}"
                text = "\n".join(filter(None, words))
                patiently(self._run.alert, title=title, text=text, level=level)


def _summary(details: Details) -> dict[str, Any]:
    severities = [finding.severity for finding in details.findings]
    summary: dict[str, Any] = {f"lens/{s}_findings": severities.count(s) for s in Severity}
    summary["lens/worst_finding"] = details.findings[0].message if details.findings else ""
    if details.forecast:
        summary |= {f"lens/forecast_{k}": value for k, value in asdict(details.forecast).items()}
    return summary
