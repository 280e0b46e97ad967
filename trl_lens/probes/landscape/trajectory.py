"""Where the weights have been: a fold of every step, and a few whole snapshots."""

import pathlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from trl_lens.numerics.sketches import WIDTH, fold_all
from trl_lens.numerics.thinning import ThinnedPath
from trl_lens.probes.weights import Weights
from trl_lens.ranks.group import Ranks
from trl_lens.ranks.pool import Pool
from trl_lens.schema.frames import Floats
from trl_lens.schema.tables import PATH

_MOST_POINTS = 1001
"""The start and a thousand steps."""
_SEEDS_A_RANK = 1 << 16
_MOST_SAVED_SNAPSHOTS, _MOST_SAVED_BYTES = 3, 256 << 20
_SAME_WEIGHTS = 0.01
"""As a share of the distance that they have come."""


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
    """Under sharding, each rank folds the pieces that it counts, and the folds are added up."""

    def __init__(self, weights: Weights, pool: Pool, first_step: int, most_snapshots: int) -> None:
        self._snapshots = {first_step: weights.flatten(weights.values())}
        self._weights = weights
        self._pool = pool if weights.is_sharded else Pool(Ranks())
        self._first_step = first_step
        self._most_snapshots = most_snapshots
        self._origin = self._folds()
        self._path = ThinnedPath(_MOST_POINTS)
        self._path.append(first_step, np.zeros(WIDTH, np.float32), keep=self._snapshots)
        self._newest: tuple[int, Tensor, Tensor] | None = None
        """A step, its fold, and the fold's copy on its way to the host."""

    def record(self, step: int) -> None:
        """Add the present weights. It waits for the device only to take a snapshot."""
        folded = (self._folds() - self._origin).sum(dim=0)
        self._newest = step, folded, folded.to("cpu", non_blocking=True)
        # Spread over the run so far, so they are taken ever more rarely.
        if (step - max(self._snapshots)) * self._most_snapshots >= step - self._first_step:
            spare = None  # Fresh memory costs several times the copy.
            if len(self._snapshots) == self._most_snapshots:
                spare = self._snapshots.pop(_most_crowded([*self._snapshots, step]))
            self._snapshots[step] = self._weights.flatten(self._weights.values(), into=spare)

    def settle(self, *, has_waited: bool) -> None:
        """Take in the newest fold. Its copy is whole if the host `has_waited` for the device."""
        if self._newest:
            (step, folded, copy), self._newest = self._newest, None
            own = np.array((copy if has_waited else folded.cpu()).numpy())
            self._pool.add(PATH.name, own, partial(self._append, step))

    def path(self) -> Path:
        """The path so far, around the newest weights."""
        self.settle(has_waited=False)
        self._pool.flush(PATH.name)
        steps, folds = list(self._path.steps), np.array(self._path.points, dtype=np.float64)
        snapshots = {steps.index(step): flat for step, flat in self._snapshots.items()}
        return Path(steps, folds - folds[-1], snapshots)

    def save(self, file: pathlib.Path) -> None:
        """With the oldest and some other snapshots, if they are small."""
        path = self.path()
        copy_bytes = self._weights.local_size * self._weights.dtype.itemsize
        count = min(len(self._snapshots), _MOST_SAVED_SNAPSHOTS, _MOST_SAVED_BYTES // copy_bytes)
        taken = list(self._snapshots)
        steps = [taken[index * len(taken) // count] for index in range(count)]
        saved = {
            "origin": self._origin.cpu(),
            "steps": torch.tensor(path.steps),
            "folds": torch.from_numpy(np.array(self._path.points)),
            **{str(step): self._snapshots[step] for step in steps},
        }
        file.write_bytes(safetensors.torch.save(saved))

    def go_on_from(self, file: pathlib.Path) -> bool:
        """Put a saved path before this one, which has just begun, if it ends at these weights."""
        saved = safetensors.torch.load(file.read_bytes())
        origin, steps, folds = saved.pop("origin"), saved.pop("steps").tolist(), saved.pop("folds")
        if steps[-1] != self._first_step or origin.shape != self._origin.shape:
            return False
        here = (self._origin.cpu() - origin).sum(dim=0)
        if not (here - folds[-1]).norm() <= _SAME_WEIGHTS * folds[-1].norm():
            return False
        earlier = sorted((int(step), flat) for step, flat in saved.items())
        self._snapshots = dict(earlier[: self._most_snapshots - 1]) | self._snapshots
        self._origin, self._first_step = origin.to(self._origin), steps[0]
        self._path = ThinnedPath(_MOST_POINTS)
        for step, fold in zip(steps, folds.numpy(), strict=True):
            self._path.append(step, fold)
        return True

    def _folds(self) -> Tensor:
        weights = self._weights
        if not weights.is_sharded:
            return fold_all(weights.values())
        counted = list(weights.counted_of(weights.values()).values())
        return fold_all(counted, first_seed=weights.ranks.index * _SEEDS_A_RANK)

    def _append(self, step: int, folds: list[Floats]) -> None:
        self._path.append(step, np.sum(folds, axis=0), keep=self._snapshots)


def _most_crowded(steps: Sequence[int]) -> int:
    """The step, other than the first and the last, whose neighbours are nearest each other."""
    return steps[min(range(1, len(steps) - 1), key=lambda i: steps[i + 1] - steps[i - 1])]
