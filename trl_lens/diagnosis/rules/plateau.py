"""A run that has long stopped improving, and has gained next to nothing.

The loss has been flat for half of the run so far, a quarter of `max_steps` and 50 steps, within 5%
of where it began. If the first record is a mean over more than ten steps, it hides the first gains,
and the limit is 0.5%. A run that gained more and then levelled off gets no finding. For preferences
it is a remark. A policy's reward that has been flat for 50 steps is a remark, and a warning after
150 if it never rose. A classifier or a regression is also held against the best constant
prediction. *Plain*, but for that. Check that the model can fit one batch.
"""

import numpy as np

from trl_lens.diagnosis.course import Course, course_of
from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.history import History
from trl_lens.diagnosis.rules.overfitting import best_so_far
from trl_lens.schema.tables import POLICY, PREFERENCES

_LEAST_STEPS, _LEAST_ROWS = 50, 128
# A policy's reward often idles this long before it takes off.
_LEAST_POLICY_STEPS = 150
# A long run may idle for a while before it takes off.
_SHARE_OF_RUN = 0.25
# One that has gained more and then levels off has converged, as far as its loss can tell.
_LITTLE_GAIN = 0.05
# In a sparse log, most of the gain is inside the first record.
_LITTLE_GAIN_AFTER_START = 0.005


def judge(history: History) -> Finding | None:
    course = course_of(history)
    if history.has_gone_on_from_a_checkpoint:
        raise NotCheckedError("The run began before this start: trl-lens diagnose sees all of it.")
    if history.has(POLICY):
        return _stalled_reward(history, course)
    needed = max(_LEAST_STEPS, _SHARE_OF_RUN * (history.number("max_steps") or 0))
    if history.step < needed:
        raise NotCheckedError(f"It needs {needed:.0f} steps.")
    late = course.late
    if late.is_flat and (found := _no_better_than_a_constant(history)):
        return found
    # With much noise, a fall that matters would not show.
    little = _LITTLE_GAIN if course.shows_start else _LITTLE_GAIN_AFTER_START
    is_clear = late.error < little * abs(late.level)
    since = course.flat_since() if abs(course.gain) < little and is_clear else None
    if since is None or history.step - since < needed:
        return None
    return Finding(
        # Preferences are trained gently on purpose, and their loss may hardly move.
        Severity.INFO if history.has(PREFERENCES) else Severity.WARNING,
        since,
        f"The {course.metric} has stopped improving, close to where it began.",
        f"It began at {course.sign * course.start:.4g} and has stayed near "
        f"{course.sign * late.level:.4g} for {history.step - since} steps.{best_so_far(history)}",
        "Check that the labels follow from the inputs, and that the model can fit one batch. Then "
        f"try another {history.rate_setting}, or more trainable weights.",
    )


def _no_better_than_a_constant(history: History) -> Finding | None:
    """A classifier or a regression can gain much by learning only how its labels are spread."""
    uses = history.uses
    late = slice(len(uses) // 2, None)
    losses, labels, targets = (uses[name][late] for name in ("loss", "label", "target"))
    if len(losses) < _LEAST_ROWS:
        return None
    if np.isfinite(labels).all():
        shares = np.unique(labels, return_counts=True)[1] / len(labels)
        constant, what = -shares @ np.log(shares), "the frequencies of the classes"
    else:
        constant, what = targets.var(), "the mean of the labels"
    if not losses.mean() > (1 - _LITTLE_GAIN / 2) * constant > 0:
        return None
    return Finding(
        Severity.WARNING,
        int(uses.steps[late][0]),
        f"The model predicts no better than {what} would, so it makes no use of its input.",
        f"The last {len(losses)} rows have a mean loss of {losses.mean():.3g}, and that constant "
        f"prediction would have {constant:.3g}.",
        "Check that each label stays with its input, and that the loss compares tensors of one "
        f"shape. Then try another {history.rate_setting}.",
    )


def _stalled_reward(history: History, course: Course) -> Finding | None:
    """Generation is expensive, so a reward that rose before it stalled gets a remark too."""
    if history.step < _LEAST_STEPS:
        raise NotCheckedError(f"It needs {_LEAST_STEPS} steps.")
    since, late = course.flat_since(), course.late
    if since is None or history.step - since < _LEAST_STEPS:
        return None
    has_risen = course.start - late.level > max(2 * late.scatter, _LITTLE_GAIN * abs(late.level))
    needed = max(_LEAST_POLICY_STEPS, _SHARE_OF_RUN * (history.number("max_steps") or 0))
    return Finding(
        Severity.WARNING if history.step - since >= needed and not has_risen else Severity.INFO,
        since,
        "The reward has stopped improving" + ("." if has_risen else ", close to where it began."),
        f"It began at {-course.start:.4g} and has stayed near {-late.level:.4g} for "
        f"{history.step - since} steps.",
        "Stop here, or use harder prompts."
        if has_risen
        else f"Check that good completions get higher rewards. Then raise {history.rate_setting}.",
    )
