"""A recording, with what charts ask of it worked out once."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from trl_lens.runs.recording import Recording
from trl_lens.schema import tables
from trl_lens.schema.frames import Frame, is_missing
from trl_lens.schema.table import Table
from trl_lens.views.envelopes import Envelope, Key, joined
from trl_lens.views.grouping import Grouping, Selection
from trl_lens.views.layers import Layers
from trl_lens.views.measures import Measure

# Series are kept binned by this stride, and every wider bin is made from those.
_KEPT_STRIDE = 16
_MOST_KEPT_SERIES = 96

T = TypeVar("T")


class RunView:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.name = recording.name
        self._version = -1
        self._current: dict[Hashable, Any] = {}
        self._anatomy: Hashable = None
        self._layers = Layers([], [])
        self._groupings: dict[tuple[int, int, Selection], Grouping] = {}
        self._kept: dict[tuple[Measure, Selection], dict[Hashable, Envelope]] = {}

    @property
    def layers(self) -> Layers:
        blocks, parameters = self.frames(tables.BLOCKS), self.frames(tables.PARAMETERS)
        anatomy = (len(self.recording.folders), len(blocks), len(parameters))
        if anatomy != self._anatomy:
            self._anatomy, self._layers = anatomy, Layers(blocks, parameters)
            self._groupings.clear()
            self._kept.clear()
        return self._layers

    @property
    def last_step(self) -> int:
        ends = (self.frames(table)[-1:] for table in (tables.STEPS, tables.METRICS, tables.SURFACE))
        return max((int(frame.steps[-1]) for end in ends for frame in end), default=0)

    def once(self, work: Callable[..., T], *arguments: Hashable) -> T:
        """`work(self, *arguments)`, which is done again only after the recording has grown."""
        if self._version != self.recording.version:
            self._version, self._current = self.recording.version, {}
        key = (work, *arguments)
        if key not in self._current:
            self._current[key] = work(self, *arguments)
        result: T = self._current[key]
        return result

    def frames(self, table: Table) -> list[Frame]:
        return self.once(_frames, table)

    def options(self, table: Table, column: str, **where: str) -> list[str]:
        """The entries of a label column, each once, in the order recorded."""
        selection = Selection((column,), tuple(where.items()))
        groupings = dict.fromkeys(self._grouping(frame, selection) for frame in self.frames(table))
        return list(dict.fromkeys(key[0] for grouping in groupings for key in grouping.keys))

    def step_near(self, table: Table, step: int | None) -> int | None:
        """The table's last step up to `step`, or else its first."""
        frames = self.frames(table)
        ends = ((f, len(f.between(None, step).steps)) for f in frames)
        earlier = [int(frame.steps[end - 1]) for frame, end in ends if end]
        return max(earlier, default=min((int(frame.steps[0]) for frame in frames), default=None))

    def records(self, table: Table, since: int | None = None) -> Iterator[dict[str, Any]]:
        """A small table's rows, one by one. A number without a value is `None`."""
        for frame in self.recording.frames(table, since):
            for index, step in enumerate(frame.steps.tolist()):
                for row in range(frame.rows):
                    record: dict[str, Any] = {"step": step}
                    for name, kind in table.columns.items():
                        if kind.is_label:
                            record[name] = frame.labels[name][row] if name in frame.labels else ""
                        else:
                            value = frame.column(name)[index, row]
                            record[name] = None if is_missing(value) else float(value)
                    yield record

    def columns(self, table: Table, step: int, **where: str) -> dict[str, NDArray[Any]]:
        """One step's rows, by column. Of rows that were recorded twice, the later."""
        at_step = (f.between(step, step) for f in self.frames(table) if f.steps[0] <= step)
        latest = {tuple(f.labels.items()): f for f in at_step if len(f.steps)}.values()
        columns = {}
        for name, kind in table.columns.items():
            parts: Sequence[Any] = [
                f.labels.get(name, ("",) * f.rows) if kind.is_label else f.column(name)[-1]
                for f in latest
            ]
            columns[name] = np.concatenate([np.empty(0, str if kind.is_label else float), *parts])
        kept = np.ones(len(columns[name]), bool)
        for name, wanted in where.items():
            kept &= columns[name] == wanted
        return {name: column[kept] for name, column in columns.items()}

    def envelope(
        self,
        measure: Measure,
        selection: Selection,
        first: int,
        last: int,
        stride: int = 1,
        keeps: Callable[[Key], bool] = lambda key: True,
    ) -> Envelope:
        """The series that `keeps` accepts, in the whole bins that cover `first` to `last`."""
        first, last = first - (first - 1) % stride, last + -last % stride
        if stride >= _KEPT_STRIDE:
            pieces = [piece.between(first, last) for piece in self._binned(measure, selection)]
        else:
            frames = self.frames(measure.table)
            near = (f for f in frames if f.steps[0] <= last and f.steps[-1] >= first)
            pieces = [
                grouping.envelope(frame.between(first, last), measure)
                for frame in near
                if (grouping := self._grouping(frame, selection)).keys
            ]
        kept: dict[int, list[int]] = {}
        for piece in pieces:
            if id(piece.keys) not in kept:
                kept[id(piece.keys)] = [i for i, key in enumerate(piece.keys) if keeps(key)]
        shown = (piece.only(kept[id(piece.keys)]) for piece in pieces if len(piece.steps))
        return joined([piece.binned(stride) for piece in shown if piece.keys], stride)

    def _binned(self, measure: Measure, selection: Selection) -> list[Envelope]:
        """A piece for each frame. Only a frame that has grown is binned again."""
        frames = [(f, self._grouping(f, selection)) for f in self.frames(measure.table)]
        old, new = self._kept.pop((measure, selection), {}), {}
        for position, (frame, grouping) in enumerate(frames):
            if grouping.keys:
                key: Hashable = (position, len(frame.steps))
                new[key] = old.get(key) or grouping.envelope(frame, measure).binned(_KEPT_STRIDE)
        self._kept[measure, selection] = new
        if len(self._kept) > _MOST_KEPT_SERIES:
            del self._kept[next(iter(self._kept))]
        return list(new.values())

    def _grouping(self, frame: Frame, selection: Selection) -> Grouping:
        layers = self.layers
        # Frames with the same labels share one mapping, which lives as long as the recording.
        key = (id(frame.labels), frame.rows, selection)
        if key not in self._groupings:
            self._groupings[key] = Grouping(frame, selection, layers)
        return self._groupings[key]


def _frames(run: RunView, table: Table) -> list[Frame]:
    return [frame for frame in run.recording.frames(table) if frame.rows]
