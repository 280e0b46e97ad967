"""The rows of the last steps, and how each step's rows compare with all before."""

import math
from collections import Counter, deque

import numpy as np

from trl_lens.diagnosis.seen_rows import SeenRows
from trl_lens.schema.frames import Frame
from trl_lens.schema.table import Kind, Table

NOVELTY = Table("novelty of the data", rarity=Kind.NUMBER, rows=Kind.COUNT, in_order=Kind.FLAG)
"""Derived from `rows` for the rules, and never stored. The rarity is the median of a step's."""

_KEPT_ROWS = 4096


class RecentRows:
    def __init__(self) -> None:
        self._frames: deque[Frame] = deque()
        self._count = 0
        self._labels: Counter[float] = Counter()
        self._last_row = math.nan

    def add(self, frame: Frame) -> Frame:
        """Takes one step's `rows`, and returns its `NOVELTY`."""
        self._frames.append(frame)
        self._count += frame.rows
        while self._count - self._frames[0].rows >= _KEPT_ROWS:
            self._count -= self._frames.popleft().rows
        rarity = frame.values.get("rarity", np.zeros((1, frame.rows)))[0]
        if "label" in frame.values:
            labels, seen = frame.values["label"][0].tolist(), self._labels.total()
            rarity = rarity + [
                math.log((seen + 1) / (self._labels[label] + 0.5)) for label in labels
            ]
            self._labels.update(labels)
        rows = frame.column("row")[0]
        # A sampler that shuffles, or groups by length, jumps back about as often as on.
        in_order = not (rows.min() < self._last_row and rows.min() > 0)
        self._last_row = rows.max()
        middle = np.sort(rarity)[(frame.rows - 1) // 2]
        return NOVELTY.at(int(frame.steps[0]), rarity=middle, rows=frame.rows, in_order=in_order)

    @property
    def seen_rows(self) -> SeenRows:
        return SeenRows(self._frames)
