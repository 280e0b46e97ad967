"""How a metric has changed from the beginning of a run to its latest steps."""

import math
from dataclasses import dataclass

import numpy as np

from trl_lens.diagnosis.curve import Curve

_SIGNIFICANT = 3.5
_MIN_POINTS_AT_START, _MAX_POINTS_AT_START = 3, 10


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    error: float

    @property
    def gain(self) -> float:
        return self.after - self.before

    @property
    def rose(self) -> bool:
        return self.gain > _SIGNIFICANT * self.error

    @property
    def fell(self) -> bool:
        return -self.gain > _SIGNIFICANT * self.error

    def __str__(self) -> str:
        return f"from {self.before:.3g} to {self.after:.3g}"


def change_of(curve: Curve, min_points: int = 12) -> Change | None:
    """Its first points against its last third, if it has enough.

    A change can be complete within a few steps, so the beginning has the length that shows it best.
    """
    values = curve.points().values
    if len(values) < min_points:
        return None
    last = values[-max(len(values) // 3, 1) :]
    opening = values[: min(len(last), _MAX_POINTS_AT_START)]
    # From neighbours' differences, so that the change itself does not count as noise.
    steps = np.concatenate(
        [np.diff(opening), np.diff(last)] if len(last) > 1 else [np.diff(values, 2)]
    )
    counts = np.arange(min(len(opening), _MIN_POINTS_AT_START), len(opening) + 1)
    befores, spreads = opening.cumsum()[counts - 1] / counts, np.sqrt(1 / counts + 1 / len(last))
    clearest = np.argmax(np.abs(befores - last.mean()) / spreads)
    error = math.sqrt(np.mean(np.square(steps)) / 2) * spreads[clearest]
    return Change(float(befores[clearest]), float(last.mean()), float(error))
