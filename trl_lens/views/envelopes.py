"""Downsampling that loses no spike: each bin of steps keeps its extremes and its NaNs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trl_lens.schema.frames import Floats

Key = tuple[str, ...]

# Each field of an envelope: how bins are joined, and what it holds where nothing was measured.
_FIELDS: dict[str, tuple[np.ufunc, Any]] = {
    "low": (np.fmin, np.float32("nan")),
    "high": (np.fmax, np.float32("nan")),
    "total": (np.add, np.float32(0)),
    "count": (np.add, np.int32(0)),
    "broken": (np.logical_or, np.False_),
}


@dataclass(frozen=True)
class Envelope:
    """Several series, binned. The arrays after `steps` have the shape (bins, series)."""

    keys: Sequence[Key]
    steps: NDArray[np.int64]
    """The first step that each bin holds. No bin is empty."""
    low: Floats
    high: Floats
    total: Floats
    count: NDArray[np.int32]
    """How many finite values `low`, `high` and `total` speak of."""
    broken: NDArray[np.bool_]
    """Whether a NaN or an inf was measured."""

    @classmethod
    def of(
        cls,
        keys: Sequence[Key],
        steps: NDArray[np.int64],
        values: Floats,
        broken: NDArray[np.bool_],
    ) -> Self:
        """A bin for each step. `values` is NaN wherever it is not finite."""
        known = ~np.isnan(values)
        total = np.where(known, values, 0)
        return cls(keys, steps, values, values, total, known.astype(np.int32), broken)

    @property
    def mean(self) -> Floats:
        return np.where(self.count > 0, self.total / np.maximum(self.count, 1), np.nan)

    def binned(self, stride: int) -> "Envelope":
        """Bin n holds the steps from `n * stride + 1` to `(n + 1) * stride`."""
        bins = (self.steps - 1) // stride
        starts = np.flatnonzero(np.diff(bins, prepend=-2))
        if len(starts) == len(bins):
            return self
        with np.errstate(over="ignore"):
            fields = {
                name: join.reduceat(getattr(self, name), starts, dtype=getattr(self, name).dtype)
                for name, (join, _) in _FIELDS.items()
            }
        return Envelope(self.keys, self.steps[starts], **fields)

    def between(self, first: int, last: int) -> "Envelope":
        kept = slice(*np.searchsorted(self.steps, [first, last + 1]))
        fields = {name: getattr(self, name)[kept] for name in _FIELDS}
        return Envelope(self.keys, self.steps[kept], **fields)

    def only(self, series: Sequence[int]) -> "Envelope":
        if len(series) == len(self.keys):
            return self
        fields = {name: getattr(self, name)[:, series] for name in _FIELDS}
        return Envelope([self.keys[index] for index in series], self.steps, **fields)


def joined(pieces: Sequence[Envelope], stride: int) -> Envelope:
    """One envelope of all the pieces' steps and series."""
    keys = list(dict.fromkeys(key for piece in pieces for key in piece.keys))
    position = {key: index for index, key in enumerate(keys)}
    steps = np.concatenate([np.empty(0, np.int64), *(piece.steps for piece in pieces)])
    fields = {
        name: np.full((len(steps), len(keys)), nothing) for name, (_, nothing) in _FIELDS.items()
    }
    start = 0
    for piece in pieces:
        rows = slice(start, start := start + len(piece.steps))
        series = slice(None) if piece.keys == keys else [position[key] for key in piece.keys]
        for name, array in fields.items():
            array[rows, series] = getattr(piece, name)
    order = np.argsort(steps, kind="stable")
    in_order = {name: array[order] for name, array in fields.items()}
    return Envelope(keys, steps[order], **in_order).binned(stride)


def stride_for(first: int, last: int, bins: int) -> int:
    """The smallest power of two that puts these steps in about `bins` bins or fewer."""
    return 1 << ((last - first) // bins).bit_length()
