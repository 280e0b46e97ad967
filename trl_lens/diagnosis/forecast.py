"""Where a curve will end, by the clock of the summed learning rate."""

from dataclasses import dataclass

import numpy as np

from trl_lens.diagnosis.curve import Points
from trl_lens.schema.frames import Floats

# The first steps follow other laws: the warm-up, and the fall to the tokens' frequencies.
_SHARE_LEFT_OUT = 0.15
# Each family is a + b * shape(x), with x = 1 now. From quick to level off, to never.
_DECAY_RATES = np.geomspace(0.5, 12, 10)
_POWERS = np.linspace(-1.5, 0.8, 10)
# The interval's half-width, from the change that is forecast, the families' disagreement and the
# noise. They were set on the benchmark's tuning runs, for 80% of them to be covered.
_PER_CHANGE, _PER_SPREAD, _PER_NOISE = 0.3, 0.5, 1.3
_FLOOR_SHARE = 0.0


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def extrapolate(points: Points, final_travel: float) -> Estimate:
    """The mean of an exponential and a power law, each averaged over its shapes by how they fit."""
    kept = points[int(_SHARE_LEFT_OUT * len(points)) :]
    x = np.append(kept.travel, final_travel) / kept.travel[-1] + 1e-3
    families = (np.exp(-np.outer(_DECAY_RATES, x)), x ** _POWERS[:, None])
    fits = [_fitted(shapes, kept.values) for shapes in families]
    now, value = np.mean([weights @ curves[:, -2:] for weights, curves in fits], axis=0)
    spread = np.sqrt(np.mean([weights @ (curves[:, -1] - value) ** 2 for weights, curves in fits]))
    weights, curves = fits[0]
    noise = np.std(kept.values - weights @ curves[:, :-1]) * np.sqrt(8 / len(kept))
    half = np.linalg.norm([_PER_CHANGE * (value - now), _PER_SPREAD * spread, _PER_NOISE * noise])
    return Estimate(float(value), float(value - half), float(value + half))


def _fitted(shapes: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Each shape's weight and its least-squares curve. A shape's last point is the run's end."""
    centred = shapes - shapes[:, :-1].mean(axis=1, keepdims=True)
    known = centred[:, :-1]
    curves = values.mean() + centred * (known @ values / (known**2).sum(axis=1))[:, None]
    errors = ((curves[:, :-1] - values) ** 2).sum(axis=1) + 1e-30
    # Neighbouring losses err alike, so they count as fewer than they are.
    weights = (errors / errors.min()) ** (-min(len(values), 40) / 4)
    return weights / weights.sum(), curves
