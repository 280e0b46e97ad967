"""Compares the forecast after a third and two thirds of a run with where the run ended."""

from collections.abc import Iterator

import numpy as np

from benchmarks.diagnosis.cases import Case, share
from trl_lens.diagnosis.review import review

# "Where it is" and "where it ended" are both the mean of this many steps.
_STEPS_AVERAGED = 10
_ONE_EPOCH = 1.1


def score_forecasts(cases: list[Case]) -> Iterator[str]:
    for thirds in (1, 2):
        errors, stays, covered, of_epochs = [], [], [], []
        for case in cases:
            now, final = thirds * len(case.losses) // 3, case.losses[-_STEPS_AVERAGED:].mean()
            forecast = review(case.recording, until=now).forecast
            if forecast.value is None or forecast.low is None or forecast.high is None:
                continue
            errors.append(abs(forecast.value - final))
            stays.append(abs(case.losses[now - _STEPS_AVERAGED : now].mean() - final))
            covered.append(bool(forecast.low <= final <= forecast.high))
            of_epochs += covered[-1:] * (case.epochs > _ONE_EPOCH)
        yield f"\nForecasts after {thirds}/3 of the run: {len(errors)} of {len(cases)} runs"
        own, other = np.median(errors), np.median(stays)
        yield f"Median error: {own:.3f}, against {other:.3f} for staying ({own / other:.2f} times)"
        yield f"Covered by the 80% interval: {share(covered)}"
        yield f"The same, for runs of several epochs: {share(of_epochs)}"
