"""Where frames go."""

import sys
from collections.abc import Callable
from pathlib import Path

from trl_lens.runs.codec import Start
from trl_lens.sinks.events import EventSink
from trl_lens.sinks.report import ReportSink
from trl_lens.sinks.sink import Sink
from trl_lens.sinks.wandb import WandbSink


def sink_openers(folder: Path, start: Start, mirror_metrics: bool) -> dict[str, Callable[[], Sink]]:
    """How to open each sink of a run, by name. The events come first, as the others read them."""
    openers: dict[str, Callable[[], Sink]] = {
        EventSink.name: lambda: EventSink(folder, start, mirror_metrics=mirror_metrics),
        ReportSink.name: lambda: ReportSink(folder, start.run_id),
    }
    if getattr(sys.modules.get("wandb"), "run", None) is not None:
        openers[WandbSink.name] = lambda: WandbSink(folder, start.run_id)
    return openers
