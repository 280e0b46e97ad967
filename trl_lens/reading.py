"""The public way to read runs."""

import os
from typing import TYPE_CHECKING

from trl_lens.runs.lookup import read_recordings, table_named
from trl_lens.runs.recording import Recording

if TYPE_CHECKING:
    import pandas as pd


class Run:
    """One recorded run. `trl_lens.read` makes these."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __repr__(self) -> str:
        return f"Run({self.name!r})"

    @property
    def name(self) -> str:
        return self._recording.name

    def table(self, name: str, steps: slice | None = None) -> "pd.DataFrame":
        """A table by its name, such as `"gradients"`.

        `steps=slice(100, 200)` keeps steps 100 to 199, and a third number keeps every nth of them.
        """
        # pandas takes most of a second to import, and training never needs it.
        from trl_lens.runs.tabular import to_dataframe

        table = table_named(name)
        steps = steps or slice(None)
        last = None if steps.stop is None else steps.stop - 1
        frames = self._recording.stream(table, steps.start, last)
        if steps.step is not None:
            first = self._recording.first_step(table) if steps.start is None else steps.start
            frames = (f.where((f.steps - (first or 0)) % steps.step == 0) for f in frames)
        return to_dataframe(table, list(frames))


def read(path: str | os.PathLike[str]) -> dict[str, Run]:
    """The runs under `path`, by their folder relative to it. A run's own folder is named `"."`."""
    return {name: Run(recording) for name, recording in read_recordings(path).items()}
