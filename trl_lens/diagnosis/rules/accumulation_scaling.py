"""An accumulated loss that is divided by the number of micro-batches too seldom or too often.

The first accumulated step's loss is N times, or one Nth of, the losses that its micro-batches give
when replayed alone. Divide by `num_items_in_batch`, or set `loss_is_scaled_for_ga`. It needs a
Trainer in one process, and does not judge GRPO or RLOO.
"""

from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.history import History
from trl_lens.schema.tables import ACCUMULATION, STEPS

# The replay has no dropout, and may leave out some micro-batches.
_TOLERANCE = 1.3


def judge(history: History) -> Finding | None:
    frame = history.recent(ACCUMULATION, 1)
    own, count = frame.column("own_loss")[0], int(frame.column("batches")[0, 0])
    step = int(frame.steps[0])
    at_step = history.recent(STEPS).between(step, step).column("loss")
    if not at_step.size or not own.min() > 0:
        raise NotCheckedError("The micro-batches' own losses are not all above 0.")
    loss = float(at_step[0, 0])

    def is_a_mean(value: float) -> bool:
        """However they are weighted, a mean of the losses lies among them."""
        return bool(own.min() / _TOLERANCE <= value <= own.max() * _TOLERANCE)

    if is_a_mean(loss):
        return None
    if is_a_mean(loss / count):
        message = f"The loss and its gradient are {count} times too large."
        fix = (
            "Divide by num_items_in_batch in compute_loss or compute_loss_func. If the loss is a "
            "mean over its own batch, set loss_is_scaled_for_ga = False on the trainer."
        )
    elif is_a_mean(loss * count):
        message = f"The loss and its gradient are {count} times too small."
        fix = "The loss is divided twice. Set loss_is_scaled_for_ga = True on the trainer."
    else:
        return None
    evidence = f"The step's loss is {loss:.4g} and its micro-batches' own average {own.mean():.4g}"
    if "trainer" in history.settings:
        evidence += f", with gradient_accumulation_steps={count}."
        return Finding(Severity.WARNING, step, message, evidence, fix)
    # Of a loop of one's own, only what it passes to the lens is known.
    message = f"The losses of a step's {count} micro-batches do not add up to their mean."
    evidence += "."
    fix = (
        f"Divide each by {count} once, before backward, and pass that to after_backward. If you "
        "do, training is right: have replay return the loss from before that division."
    )
    return Finding(Severity.WARNING, step, message, evidence, fix)
