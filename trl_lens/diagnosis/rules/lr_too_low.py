"""A rate at which the run will not get where it is heading."""

from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.history import History
from trl_lens.diagnosis.rate_probes import groups_that_differ, rates_to_try, readings
from trl_lens.schema.tables import POLICY, PREFERENCES, STEPS

# Within three times the best rate, the loss turns up again before this multiple.
_FAR = 4
# A long run has time to go far, so a probe speaks for it only once this share of it is over.
_SHARE_OF_RUN = 0.1
# Unless even the furthest multiple changes the loss by less than this share.
_CRAWLING = 0.005
_SOLVED = 0.1
# The end of a schedule is slow by design.
_SHARE_OF_PEAK = 0.3


def judge(history: History) -> Finding | None:
    if history.has(POLICY) or history.has(PREFERENCES):
        raise NotCheckedError("Policies and preferences are trained slowly on purpose.")
    probes = readings(history, 2)
    last, bests = probes[-1], [probe.best for probe in probes]
    rate = history.series(STEPS, "lr").values[-1]
    if max(bests) < _FAR or min(bests) < 1 or rate < _SHARE_OF_PEAK * history.peak_rate:
        return None
    gain = last.at(0) - last.at(last.best)
    straight = all(probe.never_turns for probe in probes)
    crawling = straight and gain < _CRAWLING * abs(last.at(0))
    early = last.step < _SHARE_OF_RUN * (history.number("max_steps") or 0)
    # A loss that is nearly 0 always falls further along the same line.
    solved = last.at(0) < _SOLVED * history.series(STEPS, "loss", opening=True).values[0]
    if solved or (early and not crawling):
        return None
    is_sure = crawling or (straight and len(probes) > 1)
    factor = 10 if straight else 3
    return Finding(
        Severity.WARNING if is_sure else Severity.INFO,
        int(history.opening(STEPS).steps[0]),
        "The learning rate is too low."
        if is_sure
        else "A higher learning rate would learn faster.",
        f"At step {last.step}, going {last.best:g} times as far as the last ten steps went would "
        f"take the loss on an unseen batch from {last.at(0):.5g} to {last.at(last.best):.5g}.",
        rates_to_try(history, factor, 10 * factor) + groups_that_differ(history),
    )
