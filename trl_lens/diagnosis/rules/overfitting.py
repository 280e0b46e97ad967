"""An evaluation loss that rises while the training loss falls, or pairs that are memorised."""

from contextlib import nullcontext, suppress

import numpy as np

from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.history import EVALUATIONS, History
from trl_lens.diagnosis.memorising import drop_at_an_epoch
from trl_lens.schema.tables import EVENTS, POLICY

# Each of the last two evaluations must be this far above the best, so that one cannot decide it.
_EVALUATIONS = 2
_RISE = 0.05
# Near zero, a rise of a few per cent is nothing. It must also undo this share of what was gained.
_SHARE_OF_GAIN = 0.02


def judge(history: History) -> Finding | None:
    drop = drop_at_an_epoch(history)
    with suppress(NotCheckedError) if drop else nullcontext():
        if found := _in_the_evaluation(history):
            return found
    return drop and Finding(
        Severity.INFO,
        drop.step,
        "The model is memorising its pairs. The lower loss says nothing of new ones.",
        f"{drop}{best_so_far(history)}",
        "Judge the run by its evaluation loss. One epoch is usual for preferences.",
    )


def _in_the_evaluation(history: History) -> Finding | None:
    steps, losses = history.series(EVALUATIONS, "loss")
    if history.has(POLICY):
        raise NotCheckedError("A policy's evaluation loss is about 0 by construction.")
    if len(steps) <= _EVALUATIONS:
        raise NotCheckedError(f"It needs more than {_EVALUATIONS} evaluations.")
    best, first = history.best, history.series(EVALUATIONS, "loss", opening=True).values[0]
    least_rise = max(_RISE * abs(best.loss), _SHARE_OF_GAIN * (first - best.loss))
    if losses[-_EVALUATIONS:].min() - best.loss <= least_rise:
        return None
    training = history.curves["loss"].points()
    split, end = np.searchsorted(training.steps, [best.step, steps[-1]], side="right")
    then, now = training.values[:split][-5:], training.values[split:end][-5:]
    # A restart of the schedule lifts both losses.
    if not (len(then) and len(now) and now.mean() < (1 - _RISE) * then.mean()):
        return None
    return Finding(
        Severity.WARNING,
        best.step,
        "The model is overfitting: it improves on the training data and worsens on the rest.",
        f"The evaluation loss rose from {best.loss:.4g} to {losses[-1]:.4g} while the training "
        f"loss fell from {then.mean():.4g} to {now.mean():.4g}.{best_so_far(history)}",
        "Set load_best_model_at_end=True, and lower num_train_epochs or add data.",
    )


def best_so_far(history: History) -> str:
    """Sentences to append, on the best evaluation and the checkpoint nearest to it."""
    if not history.has(EVALUATIONS):
        return ""
    step = history.best.step
    saved = [event for event in history.rows(EVENTS) if event["kind"] == "checkpoint"]
    nearest = min(saved, key=lambda event: abs(event["step"] - step), default=None)
    where = f" The nearest checkpoint is {nearest['detail']}." if nearest else ""
    return f" The best evaluation was at step {step}.{where}"
