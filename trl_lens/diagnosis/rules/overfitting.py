"""An evaluation loss that rises while the training loss falls, or pairs that are memorised.

Two evaluations running are 5% above the best, while the training loss has fallen. The finding names
the best step and the checkpoint nearest to it. *Plain.* Set `load_best_model_at_end=True`. Within
the first epoch, the finding says that the two kinds of data differ. If only some of several
evaluation sets get worse, it is a remark that names one. A preference loss that drops by 15% where
an epoch begins gets a remark that the pairs are memorised, and its trend is not called improving.
So does a dataset of at most 8 rows, after 20 epochs without an evaluation.
"""

from contextlib import nullcontext, suppress

import numpy as np

from trl_lens.diagnosis.evaluations import LAST
from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.history import History
from trl_lens.diagnosis.memorising import drop_at_an_epoch
from trl_lens.schema.tables import EVENTS, POLICY

_TRAINING_FALL = 0.05
_FEW_ROWS, _MANY_EPOCHS = 8, 20


def judge(history: History) -> Finding | None:
    remark = _memorises_pairs(history) or _has_few_rows(history)
    with suppress(NotCheckedError) if remark else nullcontext():
        if found := _in_the_evaluation(history):
            return found
    return remark


def _has_few_rows(history: History) -> Finding | None:
    """Where there is an evaluation, that says more."""
    if history.has(POLICY) or history.evaluations or not history.steps_an_epoch:
        return None
    if (epochs := history.step / history.steps_an_epoch) < _MANY_EPOCHS:
        return None
    if not 0 < (rows := len(np.unique(history.uses.identities))) <= _FEW_ROWS:
        return None
    return Finding(
        Severity.INFO,
        1,
        "The dataset has so few rows that the model can only memorise them.",
        f"It has {rows}, and {epochs:.0f} epochs have gone by.",
        "Unless this is a test, print len(trainer.train_dataset). A map with batched=True has to "
        "return a list with an entry for each row.",
    )


def _memorises_pairs(history: History) -> Finding | None:
    return (drop := drop_at_an_epoch(history)) and Finding(
        Severity.INFO,
        drop.step,
        "The model is memorising its pairs. The lower loss says nothing of new ones.",
        f"{drop}{best_so_far(history)}",
        "Judge the run by its evaluation loss. One epoch is usual for preferences.",
    )


def _in_the_evaluation(history: History) -> Finding | None:
    if history.has(POLICY):
        raise NotCheckedError("A policy's evaluation loss is about 0 by construction.")
    sets = {name: own for name, own in history.evaluations.items() if own.count > LAST}
    if not sets:
        raise NotCheckedError(f"It needs more than {LAST} evaluations.")
    if not (risen := [name for name, own in sets.items() if own.has_risen]):
        return None
    best, last = sets[risen[0]].best, sets[risen[0]].last[-1]
    training = history.curves["loss"].points()
    split, end = np.searchsorted(training.steps, [best.step, last.step], side="right")
    # In a sparse log, the best evaluation may come before the first record of the training loss.
    split = max(split, 1)
    then, now = training.values[:split][-5:], training.values[split:end][-5:]
    # A restart of the schedule lifts both losses.
    if not (len(then) and len(now) and now.mean() < (1 - _TRAINING_FALL) * then.mean()):
        return None
    evidence = (
        f"{risen[0] if len(sets) > 1 else 'The evaluation loss'} rose from {best.loss:.4g} to "
        f"{last.loss:.4g} while the training loss fell from {then.mean():.4g} to {now.mean():.4g}."
        + best_so_far(history, risen[0])
    )
    if len(risen) < len(sets):
        message = f"The model is getting worse on {len(risen)} of {len(sets)} evaluation sets."
        fix = "If such data matters, mix some of it into the training data."
        return Finding(Severity.INFO, best.step, message, evidence, fix)
    if last.step <= (history.steps_an_epoch or 0) and not _repeats_rows(history):
        return Finding(
            Severity.WARNING,
            best.step,
            "The model worsens on the evaluation data before it has seen any row twice, so the "
            "training data teaches something else.",
            evidence,
            "Compare a training batch with an evaluation batch: their source, preprocessing, "
            "augmentation and labels. With batch norm, check its momentum too.",
        )
    return Finding(
        Severity.WARNING,
        best.step,
        "The model is overfitting: it improves on the training data and worsens on the rest.",
        evidence,
        "Set load_best_model_at_end=True, and lower num_train_epochs or add data."
        if "lr" not in history.settings
        else "Keep the weights of the best evaluation, and train for fewer epochs or add data.",
    )


def _repeats_rows(history: History) -> bool:
    fingerprints = history.uses["fingerprint"]
    return len(np.unique(fingerprints)) < len(fingerprints) / 2


def best_so_far(history: History, name: str | None = None) -> str:
    """Sentences to append, on a set's best evaluation and the checkpoint nearest to it."""
    if not history.evaluations:
        return ""
    step = history.evaluations[name or next(iter(history.evaluations))].best.step
    saved = [event for event in history.rows(EVENTS) if event["kind"] == "checkpoint"]
    nearest = min(saved, key=lambda event: abs(event["step"] - step), default=None)
    where = f" The nearest checkpoint is {nearest['detail']}." if nearest else ""
    return f" The best evaluation was at step {step}.{where}"
