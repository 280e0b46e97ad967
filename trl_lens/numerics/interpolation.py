"""A smooth function through scattered points, and where it is least sure.

This is kriging: a Matern process around a quadratic trend. A loss surface is close to a quadratic,
so the process only has to carry the rest.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from trl_lens.schema.frames import Floats

# The likeliest of these is chosen. The lengths are in widths of the grid.
_LENGTHS = (0.35, 0.7, 1.4, 2.8)
_NOISES = (1e-11, 1e-5)


@dataclass(frozen=True)
class Kernel:
    """The process's covariance, for points in the unit square."""

    lengths: tuple[float, float]
    noise: float

    def __call__(self, first: Floats, second: Floats) -> Floats:
        offsets = (first[:, None] - second[None]) / self.lengths
        r = np.sqrt(7 * np.square(offsets).sum(axis=-1))
        matern = (1 + r + 2 * r**2 / 5 + r**3 / 15) * np.exp(-r)
        trend = (1 + (2 * first - 1) @ (2 * second - 1).T) ** 2
        return np.asarray(matern + trend)

    def factor(self, points: Floats) -> tuple[Floats, bool]:
        return cho_factor(self(points, points) + self.noise * np.eye(len(points)), lower=True)

    def uncertainty(self, points: Floats, at: Floats) -> Floats:
        """The variance left at `at` once `points` are known, whatever their values."""
        between = self(points, at)
        explained = np.einsum("ij,ij->j", between, cho_solve(self.factor(points), between))
        prior = 1 + (1 + np.square(2 * at - 1).sum(axis=1)) ** 2
        return np.asarray(prior - explained)

    def predict(self, points: Floats, values: Floats, at: Floats) -> Floats:
        mean = values.mean()
        return np.asarray(mean + self(at, points) @ cho_solve(self.factor(points), values - mean))

    def left_out_errors(self, points: Floats, values: Floats) -> Floats:
        """How far each value is from what the others predict for it."""
        inverse = cho_solve(self.factor(points), np.eye(len(points)))
        return np.asarray(np.abs(inverse @ (values - values.mean())) / np.diag(inverse))


def likeliest_kernel(points: Floats, values: Floats) -> Kernel:
    """The kernel under which `values` are most probable, at its best scale."""
    centred = values - values.mean()

    def surprise(kernel: Kernel) -> float:
        factor = kernel.factor(points)
        scale = max(float(centred @ cho_solve(factor, centred)), np.finfo(float).tiny)
        return float(len(points) * np.log(scale) + 2 * np.log(np.diag(factor[0])).sum())

    candidates = product(product(_LENGTHS, _LENGTHS), _NOISES)
    return min((Kernel(*candidate) for candidate in candidates), key=surprise)
