"""A 25 x 25 grid of a function from a few dozen evaluations, with its error."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from trl_lens.numerics.interpolation import Kernel, likeliest_kernel
from trl_lens.schema.frames import Floats

SIDE = 25

_FIRST = [*product((0, 12, 24), repeat=2), *product((5, 19), repeat=2)]
_ROUND = 4
_CHECKS = 8
_GOOD_ENOUGH = 0.01


@dataclass(frozen=True)
class Grid:
    """Flat arrays with an entry for each point, `x` varying fastest."""

    x: Floats
    y: Floats
    values: Floats
    measured: NDArray[np.bool_]
    error: float


def sample_grid(
    function: Callable[[float, float], float], xs: Floats, ys: Floats, centre: float, most: int
) -> Grid:
    x, y = (axis.ravel() for axis in np.meshgrid(xs, ys))
    unit = np.stack([axis.ravel() for axis in np.meshgrid(*[np.linspace(0, 1, SIDE)] * 2)], axis=1)
    values = np.full(SIDE * SIDE, np.nan)
    measured = (x == 0) & (y == 0)
    values[measured] = centre

    def measure(indices: list[int]) -> None:
        for index in indices:
            values[index] = function(float(x[index]), float(y[index]))
            measured[index] = True

    measure([i for column, row in _FIRST if not measured[i := row * SIDE + column]])
    misses: list[float] = []
    while True:
        known = measured & np.isfinite(values)
        kernel = likeliest_kernel(unit[known], values[known])
        guess = kernel.predict(unit[known], values[known], unit)
        span = np.ptp(values[known])
        error = max(misses[-_CHECKS:], default=0.0) / span if span else 0.0
        left = most - int(measured.sum())
        if left <= 0 or (len(misses) >= _CHECKS and error <= _GOOD_ENOUGH):
            break
        chosen = _least_known(kernel, unit, measured, min(_ROUND, left))
        measure(chosen)
        misses += [abs(values[i] - guess[i]) for i in chosen]
    return Grid(x, y, np.where(measured, values, guess), measured, float(error))


def _least_known(
    kernel: Kernel, unit: Floats, measured: NDArray[np.bool_], count: int
) -> list[int]:
    taken, chosen = measured.copy(), []
    for _ in range(count):
        chosen.append(int(np.where(taken, -np.inf, kernel.uncertainty(unit[taken], unit)).argmax()))
        taken[chosen[-1]] = True
    return chosen
