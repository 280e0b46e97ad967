"""The dashboard of a run in training, including what its earlier launches wrote."""

import posixpath
from collections.abc import Callable, Iterable
from pathlib import Path

from trl_lens.runs.codec import Start
from trl_lens.runs.logdir import Logdir
from trl_lens.runs.recording import Recording
from trl_lens.runs.segment import Segment
from trl_lens.views.dashboard import Dashboard


def own_dashboard(name: str, segments: Callable[[], Iterable[Segment]]) -> Dashboard:
    """It is made afresh each time, so that training keeps nothing that it works out."""
    recording = Recording(segments())
    return Dashboard({name: recording} if recording.segments else {})


def earlier_starts(folder: Path | str, start: Start) -> Recording | None:
    if not start.resumed_from:
        return None
    # A resumed run may have begun in a folder beside this one, as the Trainer's timestamps do.
    parent = folder.parent if isinstance(folder, Path) else posixpath.dirname(folder)
    for root in (folder, parent):
        runs = Logdir(root).refresh().values()
        found = next((run for run in runs if run.starts[0].run_id == start.run_id), None)
        if found and not found.starts[0].resumed_from:
            break
    return found
