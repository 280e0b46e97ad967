"""A residual stream that heads for the limit of its number format.

The stream's largest value is above 1,000 and has grown 10 times within 10 samples, or it is within
a factor of 2 of fp16's limit in an fp16 run. The module is the first block that shows it. A
pretrained model's steady massive activations do not count. Use bf16, or lower the rate.
"""

import numpy as np

from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.fixes import adapter_scale, leave_fp16
from trl_lens.diagnosis.history import History
from trl_lens.diagnosis.kinds import is_fp16
from trl_lens.diagnosis.stretches import onset
from trl_lens.schema.tables import RESIDUALS

_FP16_LIMIT = 65504
# Pretrained models hold values in the thousands, steadily, and a fresh one starts near 0.1 and
# rightly grows a hundredfold. So it takes both a large value and fast growth.
_LARGE = 1000.0
_GROWTH, _SAMPLES = 10.0, 10


def judge(history: History) -> Finding | None:
    frame = history.recent(RESIDUALS, _SAMPLES + 1)
    largest = frame.column("max_activation")
    now, before = largest[-1], largest[: max(1, len(largest) // 2)].max(axis=0)
    growth = now / before
    if is_fp16(history) and (near := np.isfinite(now) & (now > _FP16_LIMIT / 2)).any():
        affected, message = near, "The residual stream is within a factor of 2 of fp16's limit."
    elif len(largest) < 2:
        raise NotCheckedError("It needs two sampled steps.")
    elif (fast := np.isfinite(now) & (now > _LARGE) & (growth > _GROWTH)).any():
        # Later blocks inherit it, and earlier ones may have grown a little.
        affected = (growth > np.sqrt(growth[fast].min())) & (now > now[fast].max() / _GROWTH**2)
        affected, message = (
            affected & (now > _LARGE / _GROWTH),
            "The residual stream is growing fast.",
        )
    else:
        return None
    row = int(np.argmax(affected))
    return Finding(
        Severity.WARNING,
        onset(frame.steps, largest[:, row] > np.sqrt(now[row] * before[row]) * 0.999),
        message,
        f"Its largest value after this block went from {before[row]:.3g} to {now[row]:.3g} since "
        f"step {frame.steps[0]}." + f" fp16 ends at {_FP16_LIMIT}." * is_fp16(history),
        f"{leave_fp16(history)}Lower {history.rate_setting} or raise weight_decay. "
        f"{adapter_scale(history)}Check this block's norms and scales.",
        frame.labels["block"][row],
    )
