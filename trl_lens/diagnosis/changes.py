"""How a figure has changed from the beginning of a run to its latest steps."""

import math
from dataclasses import dataclass

import numpy as np

from trl_lens.diagnosis.curve import Curve
from trl_lens.diagnosis.history import History
from trl_lens.schema.tables import GENERATIONS, POLICY

_SIGNIFICANT = 3.5
_MOST_POINTS_AT_START = 10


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


def change_of(curve: Curve, least_points: int = 12) -> Change | None:
    """Its first points against its last third, if it has enough."""
    values = curve.points().values
    if len(values) < least_points:
        return None
    last = values[-max(len(values) // 3, 1) :]
    first = values[: min(len(last), _MOST_POINTS_AT_START)]
    # From neighbours' differences, so that the change itself does not count as noise.
    steps = np.concatenate(
        [np.diff(first), np.diff(last)] if len(last) > 1 else [np.diff(values, 2)]
    )
    error = math.sqrt(np.mean(np.square(steps)) / 2 * (1 / len(first) + 1 / len(last)))
    return Change(float(first.mean()), float(last.mean()), error)


def tied_shares(
    history: History,
) -> tuple[np.typing.NDArray[np.int64], np.typing.NDArray[np.floating]]:
    """TRL's own figure misses tied groups when rewards are scaled over the whole batch."""
    return history.series(GENERATIONS if history.has(GENERATIONS) else POLICY, "tied_share")
