"""Where frames go."""

from collections.abc import Callable
from pathlib import Path

from trl_lens.runs.codec import Start
from trl_lens.sinks.events import EventSink
from trl_lens.sinks.sink import Sink


def sink_openers(folder: Path, start: Start, mirror_metrics: bool) -> dict[str, Callable[[], Sink]]:
    """How to open each sink of a run, by name. The events come first, as the others read them."""
    openers: dict[str, Callable[[], Sink]] = {
        EventSink.name: lambda: EventSink(folder, start, mirror_metrics=mirror_metrics),
    }
    return openers
