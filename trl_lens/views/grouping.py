"""A frame's rows, gathered into series: parameters into blocks, or heads into their block."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trl_lens.schema.frames import Floats, Frame, is_missing
from trl_lens.views.envelopes import Envelope, Key
from trl_lens.views.layers import Layers, module_of
from trl_lens.views.measures import Measure


@dataclass(frozen=True)
class Selection:
    """Which rows count, and which labels tell their series apart.

    Beside a table's own labels there are `layer` and `kind`, as in `layers.Place`.
    """

    by: tuple[str, ...] = ()
    where: tuple[tuple[str, str], ...] = ()


class Grouping:
    """A selection, worked out for all the frames that have the same labels."""

    def __init__(self, frame: Frame, selection: Selection, layers: Layers) -> None:
        rows = list(range(frame.rows))
        for column, wanted in selection.where:
            entries = _labels(frame, column, layers)
            rows = [row for row in rows if entries[row] == wanted]
        columns = [_labels(frame, column, layers) for column in selection.by]
        members: dict[Key, list[int]] = {}
        for row in rows:
            members.setdefault(tuple([column[row] for column in columns]), []).append(row)
        self.keys = list(members)
        order = [row for group in members.values() for row in group]
        self._order = slice(None) if order == list(range(frame.rows)) else np.array(order, int)
        self._starts = np.cumsum([0, *map(len, members.values())])[:-1]
        self._one_each = len(order) == len(members)
        names = frame.labels.get("parameter")
        self._sizes = np.array([layers.place(names[row]).size for row in order] if names else 1.0)

    def envelope(self, frame: Frame, measure: Measure) -> Envelope:
        """The series at each of the frame's steps."""
        with np.errstate(all="ignore"):
            values, broken = self._read(frame, measure.column)
            if not self._one_each:
                values = self._combined(frame, measure, values)
                broken = np.logical_or.reduceat(broken, self._starts, axis=1)
            values = values.astype(np.float32, copy=False)
        values = np.where(broken | np.isinf(values), np.nan, values)
        return Envelope.of(self.keys, frame.steps, values, broken)

    def _read(self, frame: Frame, column: str) -> tuple[Floats, NDArray[np.bool_]]:
        values = frame.column(column)[:, self._order]
        return values, ~(np.isfinite(values) | is_missing(values))

    def _combined(self, frame: Frame, measure: Measure, values: Floats) -> Floats:
        result: Floats
        match measure.combine:
            case "high" | "low":
                extreme = np.fmax if measure.combine == "high" else np.fmin
                result = extreme.reduceat(values, self._starts, axis=1)
            case "mean":
                weights = np.where(np.isnan(values), np.nan, self._sizes)
                result = self._sum(values * weights) / self._sum(weights)
            case "norm":
                result = self._norm(values)
            case (above, below):
                result = self._norm(self._read(frame, above)[0])
                result /= self._norm(self._read(frame, below)[0])
        return result

    def _norm(self, values: Floats) -> Floats:
        return np.sqrt(self._sum(np.square(values, dtype=np.float64)))

    def _sum(self, values: Floats) -> Floats:
        """Of the values that are known. NaN if none is."""
        unknown = np.isnan(values)
        if not unknown.any():
            return np.add.reduceat(values, self._starts, axis=1)
        total = np.add.reduceat(np.where(unknown, 0, values), self._starts, axis=1)
        return np.where(np.logical_and.reduceat(unknown, self._starts, axis=1), np.nan, total)


def _labels(frame: Frame, column: str, layers: Layers) -> tuple[str, ...]:
    blank = ("",) * frame.rows
    parameters = frame.labels.get("parameter", blank)
    if column == "layer":
        pairs = zip(frame.labels.get("block", blank), parameters, strict=True)
        return tuple(block or module_of(parameter) for block, parameter in pairs)
    if column == "kind":
        return tuple(layers.place(parameter).kind for parameter in parameters)
    return frame.labels.get(column, blank)
