"""What counts as a spike. The probe that keeps its evidence and the rule that reports it agree."""

from collections.abc import Sequence
from statistics import median

# The steps that a norm is compared with, and the fewest that will do.
PAST_STEPS = 40
_MIN_PAST_STEPS = 8
# Both must hold: far above the usual norm, and well above the large ones. The second prevents false
# alarms where norms are always noisy, as with small batches, preferences and rewards.
_TIMES_USUAL = 6.0
_TIMES_LARGE = 3.0


def usual_norm(past: Sequence[float]) -> float | None:
    """The median of the recent norms that are finite and not zero, if there are enough."""
    real = _real(past)
    return median(real) if len(real) >= _MIN_PAST_STEPS else None


def is_spike(norm: float, past: Sequence[float]) -> bool:
    real = sorted(_real(past))
    if len(real) < _MIN_PAST_STEPS:
        return False
    usual = real[len(real) // 2]
    # Earlier spikes must not hide this one. They are the few large norms that lie above a gap.
    gaps = (i for i in range(len(real) * 2 // 3, len(real)) if real[i] > _TIMES_LARGE * real[i - 1])
    first_spike = next((i for i in gaps if real[i] > _TIMES_USUAL * usual), len(real) - 1)
    return norm > max(_TIMES_USUAL * usual, _TIMES_LARGE * real[first_spike - 1])


def _real(past: Sequence[float]) -> list[float]:
    return [norm for norm in past[-PAST_STEPS:] if 0 < norm < float("inf")]
