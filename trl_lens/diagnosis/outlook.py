"""The run's trend, where it will end, and what might do better."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

import numpy as np

from trl_lens.diagnosis.advice import advice_for
from trl_lens.diagnosis.course import Course, course_of, line_through, metric_of
from trl_lens.diagnosis.finding import Finding, NotCheckedError
from trl_lens.diagnosis.forecast import extrapolate
from trl_lens.diagnosis.history import History
from trl_lens.schema.frames import Frame
from trl_lens.schema.tables import FORECAST, SCHEDULE, STEPS

# A curve says little about where it will be after more than this many times its length.
_FURTHEST = 10
# Swings of this share of the level, which neighbouring steps share or mirror, are not batch noise.
_SWING, _LIKENESS = 0.1, 0.6
_CONVERGED_GAIN = 0.05


@dataclass(frozen=True)
class Outlook:
    metric: str
    trend: str | None = None
    """`improving`, `converged`, `plateau`, `oscillating` or `diverging`."""
    final_step: int | None = None
    value: float | None = None
    low: float | None = None
    high: float | None = None
    advice: str = ""
    abstained: str = ""
    """Why there is no `value`."""

    def frame(self, step: int) -> Frame:
        return FORECAST.at(step, **{c: v for c, v in asdict(self).items() if c in FORECAST.columns})


def outlook_of(history: History, findings: Mapping[str, Finding]) -> Outlook:
    planned = history.number("max_steps")
    outlook = Outlook(
        metric_of(history),
        final_step=int(planned) if planned and planned > 0 else None,
        advice=advice_for(history, findings),
    )
    try:
        if "non-finite" in findings and not np.isfinite(
            history.series(STEPS, "grad_norm").values[-1]
        ):
            return replace(outlook, trend="diverging", abstained="The run is not finite.")
        course = course_of(history)
        outlook = replace(outlook, trend=_trend(course, crawling="lr-too-low" in findings))
        return _with_forecast(outlook, course, history)
    except NotCheckedError as reason:
        return replace(outlook, abstained=str(reason))


def _trend(course: Course, *, crawling: bool) -> str:
    late = course.late
    if not late.is_flat and late.change < 0:
        return "improving"
    if (
        late.scatter > _SWING * max(abs(late.level), abs(course.start))
        and abs(late.likeness) > _LIKENESS
    ):
        return "oscillating"
    whole = line_through(course.points.values)
    if not late.is_flat or (whole.change > 0 and not whole.is_flat):
        return "diverging"
    # A slow fall is lost in the noise of half a run.
    if crawling or (course.gain < _CONVERGED_GAIN and not whole.is_flat):
        return "improving"
    return "converged" if course.gain > _CONVERGED_GAIN else "plateau"


def _with_forecast(outlook: Outlook, course: Course, history: History) -> Outlook:
    if outlook.final_step is None:
        raise NotCheckedError("The run's last step is not known.")
    if history.step >= outlook.final_step:
        raise NotCheckedError("The run has reached its last step.")
    if outlook.trend == "diverging":
        raise NotCheckedError("A diverging run has no curve to follow.")
    final_travel = history.travel + _travel_left(history, outlook.final_step)
    if not 0 < final_travel <= _FURTHEST * history.travel:
        raise NotCheckedError(
            "It is too early: under a tenth of the schedule's summed rate is spent."
        )
    estimate = extrapolate(course.points, final_travel)
    figures = course.sign * np.array([estimate.value, estimate.low, estimate.high])
    if course.metric == "loss" and course.points.values.min() >= 0:
        figures = figures.clip(min=0)
    low, value, high = sorted(figures.tolist())
    return replace(outlook, value=value, low=low, high=high)


def _travel_left(history: History, final_step: int) -> float:
    if history.has(SCHEDULE):
        plan = history.recent(SCHEDULE, 1)
        steps = np.linspace(history.step + 1, final_step, 512)
        mean_rate = np.interp(steps, plan.column("planned_step")[0], plan.column("lr")[0]).mean()
    else:
        # A rate that has begun to fall is taken to end at 0, as the usual schedules do.
        rate = history.series(STEPS, "lr").values[-1]
        mean_rate = rate / 2 if rate < history.peak_rate else rate
    return float(mean_rate) * (final_step - history.step)
