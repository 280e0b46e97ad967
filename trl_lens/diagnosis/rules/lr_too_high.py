"""A learning rate that overwrites the weights, drives the loss up, or undoes its own gains.

Adam's peak learning rate, reached or planned, is about as large as a typical weight; or the loss
has risen well above its start (*plain*), which is critical at 50 times; or the attention's entropy
has nearly halved while the loss is above its start. It is a remark if the weights grow to three
times their norm unusually fast, or if a run that is nearly over has gained under 10% while ten
steps move the loss by more. The finding gives a range to try.
"""

from contextlib import suppress

import numpy as np

from trl_lens.diagnosis.course import course_of
from trl_lens.diagnosis.data_changes import recent_change
from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.fixes import adapter_scale
from trl_lens.diagnosis.history import History
from trl_lens.diagnosis.rate_probes import (
    first_loss,
    groups_that_differ,
    planned_peak,
    rates_to_try,
    telling_readings,
)
from trl_lens.diagnosis.stretches import onset
from trl_lens.schema.tables import HEADS, OPTIMIZER, POLICY, STEPS, UPDATES

# Adam moves each weight by about the rate. The best rates of even tiny models are under a quarter
# of a typical weight.
_SHARE_OF_A_WEIGHT = 0.8
# Several steps running, since batches differ. In nats as well, since a small loss doubles easily.
_STEPS, _RISE, _RISE_IN_NATS = 4, 1.3, 1.0
# At these factors two steps will do: there may be no third before it overflows.
_SOARING = (1.5, 50.0)
# A loss that rises while the weights hardly move is the data's doing.
_LEAST_UPDATE_RATIO = 1e-3
# At the best learning rates of the tuning runs, the weights grow at most 2.2 times, and their
# squared norm by about this share of its start in each step. In a long run they may grow further.
_GROWTH, _USUAL_GROWTH_A_STEP, _FAST = 3.0, 0.01, 2.5
_FIRST_STEPS = 10
_SHARE_OF_ENTROPY = 0.55
# A slow starter has gained little before this share of its run, too.
_SHARE_OF_RUN = 0.8
# As a share of the first loss.
LITTLE_GAIN = 0.1


def judge(history: History) -> Finding | None:
    found = _overwrites(history)
    if found is None and history.has(POLICY):
        raise NotCheckedError("A policy's loss does not tell the best rate.")
    if found or recent_change(history):
        return found
    return (
        _rises(history)
        or _attention_collapses(history)
        or _swells(history)
        or _is_unsettled(history)
    )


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
    if (peak := planned_peak(history)) < _SHARE_OF_A_WEIGHT * typical:
        return None
    steps, rates = history.series(STEPS, "lr")
    evidence = f"At its peak, a step moves a weight of about {typical:.2g} by about {peak:.2g}."
    reached = rates >= _SHARE_OF_A_WEIGHT * typical
    since = onset(steps, reached) if reached[-1] else history.step
    return _finding(history, Severity.WARNING, since, evidence, 0.1 * typical / peak)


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
    return _finding(history, severity, onset(steps, above), evidence, 0.05)


def _attention_collapses(history: History) -> Finding | None:
    """Attention sharpens in healthy training too, but then the loss falls."""
    if not history.has(HEADS, "entropy") or history.has_gone_on_from_a_checkpoint:
        return None
    entropies = (f.column("entropy")[0] for f in (history.opening(HEADS), history.recent(HEADS, 1)))
    first, now = (np.nansum(each) / np.isfinite(each).sum() for each in entropies)
    start, level = first_loss(history), history.series(STEPS, "loss").values[-_FIRST_STEPS:].mean()
    if not (now < _SHARE_OF_ENTROPY * first and level > start):
        return None
    evidence = (
        f"The attention's mean entropy has fallen from {first:.2g} to {now:.2g} nats, and the loss "
        f"has gone from {start:.3g} to {level:.3g}."
    )
    return _finding(history, Severity.WARNING, history.step, evidence, 0.1)


def _swells(history: History) -> Finding | None:
    if not history.has(UPDATES):
        return None
    first, last = history.opening(UPDATES), history.recent(UPDATES, 1)
    growth = np.linalg.norm(last.column("weight_norm")) / np.linalg.norm(
        first.column("weight_norm")[0]
    )
    steps = int(last.steps[0] - first.steps[0])
    excess = (growth**2 - 1) / (_USUAL_GROWTH_A_STEP * max(steps, _FIRST_STEPS))
    # An adapter or a head may begin at about 0, and then grows at any learning rate.
    from_nothing = np.median(first.column("update_ratio")[0]) >= 1
    if not (_GROWTH < growth < np.inf and excess > _FAST) or from_nothing:
        return None
    evidence = (
        f"The trainable weights have grown to {growth:.2g} times their norm in {steps} steps."
    )
    return _finding(history, Severity.INFO, history.step, evidence, min(excess**-0.5, 1 / 3))


def _is_unsettled(history: History) -> Finding | None:
    """Noise in the labels looks the same, so this is only a remark."""
    if history.step < _SHARE_OF_RUN * (history.number("max_steps") or 0):
        return None
    with suppress(NotCheckedError):
        course, start = course_of(history), first_loss(history)
        level = course.late.level
        harm, step = max(
            (max(abs(p.curvature), -p.gain), p.step) for p in telling_readings(history)
        )
        if start - level < LITTLE_GAIN * abs(start) < harm and not course.still_falls:
            evidence = (
                f"The loss has gone only from {start:.3g} to {level:.3g}, while the ten steps "
                f"before step {step} moved that of an unseen batch by {harm:.2g}."
            )
            return _finding(history, Severity.INFO, history.step, evidence, 0.1)
    return None


def _finding(
    history: History, severity: Severity, step: int, evidence: str, factor: float
) -> Finding:
    sure = severity != Severity.INFO
    message = "The learning rate is too high." if sure else "A lower learning rate may end better."
    fix = rates_to_try(history, factor) + groups_that_differ(history)
    return Finding(severity, step, message, evidence, f"{fix} {adapter_scale(history)}".strip())
