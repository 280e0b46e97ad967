"""A learning rate that is zero for a large part of the run, or a warm-up that outlasts it.

The learning rate is 0 for a fifth of the planned steps, or of the steps so far, after it has been
above 0. Or the warm-up outlasts the run, which is a remark if it gets to 80% of the rate. *Plain*,
for the steps so far. Give the scheduler the number of optimiser steps.
"""

import numpy as np

from trl_lens.diagnosis.finding import Finding, Severity
from trl_lens.diagnosis.history import History
from trl_lens.diagnosis.stretches import lasted, onset
from trl_lens.schema.tables import SCHEDULE, STEPS

_IDLE_SHARE, _LEAST_STEPS = 0.2, 5

_FIX = (
    "Give the scheduler num_training_steps equal to the run's optimiser steps. One that Accelerate "
    "has prepared steps once for each process, and must not be stepped for each micro-batch."
)


def judge(history: History) -> Finding | None:
    return (_in_the_plan(history) if history.has(SCHEDULE) else None) or _so_far(history)


def _in_the_plan(history: History) -> Finding | None:
    plan = history.recent(SCHEDULE, 1)
    steps, rates = plan.column("planned_step")[0].astype(np.int64), plan.column("lr")[0]
    planned, idle = int(steps[-1]), lasted(steps, rates <= 0)
    if rates.any() and idle >= max(_LEAST_STEPS, _IDLE_SHARE * planned):
        return Finding(
            Severity.WARNING,
            int(plan.steps[0]) + 1,
            f"The learning rate will be 0 for {idle / planned:.0%} of the run.",
            f"The schedule reaches 0 at step {onset(steps, rates <= 0)} of {planned}.",
            _FIX,
        )
    wanted = history.number(history.rate_setting) or 0
    is_rising = len(steps) > _LEAST_STEPS and (np.diff(rates) > 0).all()
    if is_rising and planned >= 2 * _LEAST_STEPS:
        return Finding(
            Severity.WARNING if rates[-1] < (1 - _IDLE_SHARE) * wanted else Severity.INFO,
            int(plan.steps[0]) + 1,
            "The warm-up outlasts the run.",
            f"At the last step, {planned}, the learning rate has risen only to {rates[-1]:.2g}.",
            f"Set warmup_steps to about {max(planned // 10, 1)}.",
        )
    return None


def _so_far(history: History) -> Finding | None:
    steps, rates = history.series(STEPS, "lr")
    idle = lasted(steps, rates == 0)
    if not history.peak_rate or idle < max(_LEAST_STEPS, _IDLE_SHARE * history.step):
        return None
    return Finding(
        Severity.WARNING,
        onset(steps, rates == 0),
        "The learning rate has fallen to 0, and the run goes on.",
        f"It has been 0 for the last {idle} of {history.step} steps.",
        _FIX,
    )
