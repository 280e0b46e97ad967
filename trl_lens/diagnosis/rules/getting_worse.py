"""A loss, or a policy's reward, that has become clearly worse than it once was.

Each of the last two tenths of the run is worse than its best tenth by 25%, by 10% of the first
value and by five standard errors, and no other rule has named a cause. A restart of the schedule
does not count unless the loss passes its start. *Plain*, from five records. See whether the data
changes there; if it does not, lower the learning rate.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trl_lens.diagnosis.course import course_of
from trl_lens.diagnosis.finding import Finding, Severity
from trl_lens.diagnosis.history import History
from trl_lens.diagnosis.rules.overfitting import best_so_far

# The last two stretches of this share of the run are each held against the best stretch.
_SHARE_OF_RUN = 0.1
# They must be worse by this share of its level, this share of the start, and these standard errors.
_OF_THE_BEST, _OF_THE_START, _ERRORS = 0.25, 0.1, 5.0
_SPARSE, _NOISE_OF_A_STEP = 50, 0.5
# A schedule that restarts lifts the loss for a while.
_RESTART = 1.5


def judge(history: History) -> Finding | None:
    course = course_of(history)
    points, width = course.points, max(round(_SHARE_OF_RUN * len(course.points)), 1)
    means = sliding_window_view(points.values, width).mean(axis=1)
    at = int(means[: -2 * width].argmin())
    best, now = means[at], min(means[-1], means[-1 - width])
    noise = np.sqrt(np.mean(np.diff(points.values) ** 2) / 2)
    if history.steps_an_epoch and (steps_each := np.diff(points.steps).mean()) >= _SPARSE:
        # Few records hardly show their noise. A Trainer logs means, which have little.
        noise = min(noise, _NOISE_OF_A_STEP * max(abs(now), abs(best)) / np.sqrt(steps_each))
    error = noise * np.sqrt(2 / width)
    if now - best <= max(
        _OF_THE_BEST * abs(best), _OF_THE_START * abs(course.start), _ERRORS * error
    ):
        return None
    rates = np.diff(points.travel) / np.diff(points.steps)
    if (
        now < course.start
        and rates[-2 * width :].max() > _RESTART * rates[max(at - 1, 0) :][:width].min()
    ):
        return None
    step = round(points.steps[at + width // 2])
    than = "when the run began" if now > course.start else "it has been"
    return Finding(
        Severity.WARNING,
        step,
        f"The {course.metric} is worse than {than}.",
        f"It was {course.sign * best:.3g} at step {step}, and {course.sign * means[-1]:.3g} at "
        f"step {history.step}.{best_so_far(history)}",
        f"See whether the data changes after step {step}. If it does not, train again from "
        f"before that step with a lower {history.rate_setting}.",
    )
