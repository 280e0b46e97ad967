"""A run in training, read back from its own folder."""

from pathlib import Path

from trl_lens.runs.logdir import Logdir
from trl_lens.runs.recording import Recording
from trl_lens.views.dashboard import Dashboard


def read_own_run(folder: Path, run_id: str) -> Dashboard:
    """A dashboard of this run alone, named after its folder.

    It is read afresh each time, so that training keeps no memory that grows with the run.
    """
    recording = find_own_run(folder, run_id)
    return Dashboard({folder.name: recording} if recording else {})


def find_own_run(folder: Path, run_id: str) -> Recording | None:
    # A resumed run may have begun in a folder beside this one, as the Trainer's timestamps do.
    for root in (folder, folder.parent):
        found = [run for run in Logdir(root).refresh().values() if run.starts[0].run_id == run_id]
        if found and not found[0].starts[0].resumed_from:
            break
    return found[0] if found else None
