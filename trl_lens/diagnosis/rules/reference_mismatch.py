"""A reference model that differs from the policy before the first update.

At step 1, DPO's or KTO's reference differs from the policy by 0.05 nats a token, or a policy's KL
is over 0.5. From 0.02 it is a remark. *Plain*, if step 1 was logged. Save the model that training
starts from, and let the trainer load its reference from there.
"""

import numpy as np

from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.history import History
from trl_lens.schema.tables import POLICY, PREFERENCES

# In nats a token. Two copies of one model in bf16 differ by under a hundredth on average.
_SLIGHT, _CLEAR = 0.02, 0.05
# The same, for a whole answer whose length is not known.
_SLIGHT_AN_ANSWER = 5.0


def judge(history: History) -> Finding | None:
    is_policy = history.has(POLICY)
    table, column = (POLICY, "kl") if is_policy else (PREFERENCES, "chosen_reward")
    steps, values = history.series(table, column, opening=True)
    if steps[0] != 1:
        raise NotCheckedError("The first step was not recorded by itself.")
    if history.settings.get("disable_dropout") == "False" and not is_policy:
        raise NotCheckedError("With dropout on, the policy differs from any reference.")
    if is_policy:
        gap, evidence = float(values[0]), f"At step 1 the KL is {values[0]:.3g}."
    else:
        nats = abs(float(values[0])) / (history.number("beta") or 0.1)
        gap = nats / _answer_length(history)
        evidence = f"At step 1 rewards/chosen is {values[0]:.3g}, and it should be 0."
    if not gap > _SLIGHT:
        return None
    return Finding(
        # A policy's dropout is on by default, and that alone gives it a small KL.
        Severity.WARNING if gap > _CLEAR * (10 if is_policy else 1) else Severity.INFO,
        1,
        "The reference is not the model that training starts from.",
        evidence,
        "Pass ref_model=None, and a model that was loaded from a saved checkpoint, since the "
        "trainer loads its reference by that name. Merge an earlier adapter before adding the new "
        "one.",
    )


def _answer_length(history: History) -> float:
    uses = history.uses
    if not len(uses):
        return _SLIGHT_AN_ANSWER / _SLIGHT
    sides = 1 + np.isfinite(uses["rejected_length"])
    return max(float(np.mean(uses["tokens"] / sides)), 1)
