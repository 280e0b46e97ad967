"""A rate that overwrites the weights, drives the loss up, or overshoots."""

import numpy as np

from trl_lens.diagnosis.data_changes import recent_change
from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.history import History
from trl_lens.diagnosis.rate_probes import groups_that_differ, rates_to_try, readings
from trl_lens.diagnosis.stretches import onset
from trl_lens.schema.tables import OPTIMIZER, POLICY, PREFERENCES, RATE_PROBE, STEPS, UPDATES

# Adam moves each weight by about the rate. The best rates of even tiny models are under a quarter
# of a typical weight.
_SHARE_OF_A_WEIGHT = 0.8
# Several steps running, since batches differ. In nats as well, since a small loss doubles easily.
_STEPS, _RISE, _RISE_IN_NATS = 4, 1.3, 1.0
# At these factors two steps will do: there may be no third before it overflows.
_SOARING = (1.5, 50.0)
# A loss that rises while the weights hardly move is the data's doing.
_LEAST_UPDATE_RATIO = 1e-3
# What ten more steps the same way would add to the loss, as a share of the first loss. At the best
# rates it is under a tenth.
_SOME_OVERSHOOT, _MUCH_OVERSHOOT = 0.13, 0.3


def judge(history: History) -> Finding | None:
    found = _overwrites(history)
    if found is None and history.has(POLICY):
        raise NotCheckedError("A policy's loss does not tell the best rate.")
    if found or recent_change(history):
        return found
    return _rises(history) or _overshoots(history)


def _overwrites(history: History) -> Finding | None:
    if not history.has(UPDATES) or "Adam" not in history.settings.get("optimizer", ""):
        return None
    layout, norms = history.layout, history.opening(UPDATES).column("weight_norm")[0]
    if len(norms) != len(layout.names):
        return None
    matrices = (norms > 0) & (layout.kinds != "norm") & np.char.endswith(layout.names, "weight")
    if not matrices.any():
        return None
    typical = float(np.median((norms / np.sqrt(layout.sizes))[matrices]))
    if history.peak_rate < _SHARE_OF_A_WEIGHT * typical:
        return None
    steps, rates = history.series(STEPS, "lr")
    evidence = f"A step moves a weight of about {typical:.2g} by about {history.peak_rate:.2g}."
    since = onset(steps, rates >= _SHARE_OF_A_WEIGHT * typical)
    return _finding(history, Severity.WARNING, since, evidence, 0.1 * typical / history.peak_rate)


def _rises(history: History) -> Finding | None:
    steps, losses = history.series(STEPS, "loss")
    if len(steps) < 3:
        raise NotCheckedError("It needs 3 records of the loss.")
    first, second = history.series(STEPS, "loss", opening=True).values[:2]
    # The second batch may be harder, but not by this much.
    start = float(np.clip(second, first, 2 * abs(first)))
    above = losses > max(_RISE * start, start + _RISE_IN_NATS)
    soaring = np.isfinite(losses[-1]) and (losses[-2:] / max(start, 1) > _SOARING).all()
    if not (soaring or above[-_STEPS:].all()):
        return None
    if history.has(OPTIMIZER):
        ratios = history.recent(OPTIMIZER, 3).column("update_ratio")
        if (ratios < _LEAST_UPDATE_RATIO).all():
            return None
    evidence = f"The loss began at {start:.3g} and has risen to {losses[-1]:.3g}."
    severity = Severity.CRITICAL if soaring else Severity.WARNING
    return _finding(history, severity, onset(steps, above), evidence, 0.1)


def _overshoots(history: History) -> Finding | None:
    # A preference loss is steep enough to overshoot at any useful rate.
    if not history.has(RATE_PROBE) or history.has(PREFERENCES):
        return None
    (probe,) = readings(history, 1)
    # A run that begins near its end, as a resumed one does, has little loss to take a share of.
    start = max(history.series(STEPS, "loss", opening=True).values[0], 1)
    overshoot = (probe.at(1) - probe.at(0)) / start
    if probe.best > 0 or not overshoot > _SOME_OVERSHOOT:
        return None
    evidence = (
        f"At step {probe.step}, going as far again as the last ten steps went would take the loss "
        f"on an unseen batch from {probe.at(0):.3g} to {probe.at(1):.3g}."
    )
    severity = Severity.WARNING if overshoot > _MUCH_OVERSHOOT else Severity.INFO
    return _finding(history, severity, probe.step - 10, evidence, 0.3)


def _finding(
    history: History, severity: Severity, step: int, evidence: str, most: float
) -> Finding:
    sure = severity != Severity.INFO
    message = "The learning rate is too high." if sure else "A lower learning rate may end better."
    fix = rates_to_try(history, most / 10, most) + groups_that_differ(history)
    return Finding(severity, step, message, evidence, fix)
