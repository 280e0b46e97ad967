"""Arguments that several commands take."""

from typing import Annotated

import typer

from trl_lens.runs.recording import Recording
from trl_lens.runs.run import read_recordings

Folder = Annotated[str, typer.Argument(help="A folder of runs, as for tensorboard --logdir.")]
RunName = Annotated[str | None, typer.Option("--run", help="Only the run of this name.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def chosen_runs(path: str, name: str | None) -> dict[str, Recording]:
    """The runs under `path`, or only the one called `name`."""
    runs = read_recordings(path)
    if name is None:
        return runs
    if name not in runs:
        raise ValueError(f"There is no run {name!r} in {path}. The runs are: {', '.join(runs)}.")
    return {name: runs[name]}
