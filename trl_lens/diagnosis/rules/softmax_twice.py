"""A loss that expects logits or their log_softmax, and is given probabilities.

Every `cross_entropy`, `nll_loss`, `kl_div` or `binary_cross_entropy_with_logits` of a loss of your
own is given the result of a softmax or a sigmoid. Pass the logits.
"""

from trl_lens.diagnosis.finding import Finding, Severity
from trl_lens.diagnosis.history import History
from trl_lens.schema.audit import Check


def judge(history: History) -> Finding | None:
    (tally,) = history.audited(Check.LOSS_OF_PROBABILITIES).values()
    if not tally.holds(1):
        return None
    return Finding(
        Severity.WARNING,
        tally.step,
        "The loss is given probabilities, so confident mistakes get almost no gradient.",
        f"In {tally} calls, its input came straight from a softmax or a sigmoid.",
        "Pass the logits to cross_entropy or binary_cross_entropy_with_logits, and the result of "
        "log_softmax to nll_loss or kl_div.",
    )
