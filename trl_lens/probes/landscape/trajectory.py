"""Where the weights have been: a fold of every step, and a few whole snapshots."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from trl_lens.numerics.sketches import fold_all
from trl_lens.numerics.thinning import ThinnedPath
from trl_lens.probes.weights import Weights
from trl_lens.schema.frames import Floats

_MOST_POINTS = 1001
"""The start and a thousand steps."""


@dataclass(frozen=True)
class Path:
    """Points in the space of the weights, the plane's centre among them."""

    steps: Sequence[int]
    folds: Floats
    """(points, width): folds of each point minus the centre."""
    snapshots: dict[int, Tensor]
    """The flat weights of some points, by their row in `folds`."""
    runs: Sequence[str] | None = None


class Trajectory:
    def __init__(self, weights: Weights, first_step: int, most_snapshots: int) -> None:
        self._snapshots = {first_step: weights.flatten(weights.parameters)}
        self._weights = weights
        self._first_step = first_step
        self._most_snapshots = most_snapshots
        self._origin = fold_all(weights.parameters)
        self._path = ThinnedPath(_MOST_POINTS)
        self._on_device: dict[int, Tensor] = {}
        self._fold(first_step)

    def record(self, step: int, *, may_wait: bool) -> None:
        """Add the present weights. Only with `may_wait` do the folds so far come to the host."""
        self._fold(step)
        if may_wait:
            self._fetch()
        # Spread over the run so far, so they are taken ever more rarely.
        if (step - max(self._snapshots)) * self._most_snapshots >= step - self._first_step:
            if len(self._snapshots) == self._most_snapshots:
                del self._snapshots[_most_crowded([*self._snapshots, step])]
            self._snapshots[step] = self._weights.flatten(self._weights.parameters)

    def path(self) -> Path:
        """The path so far, around the newest weights."""
        self._fetch()
        steps, folds = list(self._path.steps), np.array(self._path.points, dtype=np.float64)
        snapshots = {steps.index(step): flat for step, flat in self._snapshots.items()}
        return Path(steps, folds - folds[-1], snapshots)

    def _fold(self, step: int) -> None:
        self._on_device[step] = (fold_all(self._weights.parameters) - self._origin).sum(dim=0)

    def _fetch(self) -> None:
        for step, folded in self._on_device.items():
            self._path.append(step, folded.cpu().numpy(), keep=self._snapshots)
        self._on_device.clear()


def _most_crowded(steps: Sequence[int]) -> int:
    """The step, other than the first and the last, whose neighbours are nearest each other."""
    return steps[min(range(1, len(steps) - 1), key=lambda i: steps[i + 1] - steps[i - 1])]
