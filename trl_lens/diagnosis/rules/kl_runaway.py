"""A policy that leaves its reference fast, and gets nothing for it.

The KL to the reference is above 1 nat a token, and it came suddenly or bought no reward; or it is
above 10. *Plain.* Raise `beta`, and read some completions.
"""

import numpy as np

from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.history import History
from trl_lens.diagnosis.stretches import onset
from trl_lens.schema.tables import POLICY

# The median of a few steps, since the estimator has a long tail.
_RECORDS = 5
# In nats a token. Past the first, the text is another model's; the second is never healthy.
_FAR, _LOST = 1.0, 10.0
# Far is healthy if it was reached over more steps than this, or bought a better reward.
_SUDDEN_RECORDS, _SUDDEN_GROWTH = 10, 10.0


def judge(history: History) -> Finding | None:
    steps, divergences = history.series(POLICY, "kl")
    if len(steps) <= _RECORDS:
        raise NotCheckedError(f"It needs more than {_RECORDS} records of the KL.")
    now = float(np.median(divergences[-_RECORDS:]))
    if not now > _FAR:
        return None
    before = float(np.median(divergences[:-_RECORDS][-2 * _SUDDEN_RECORDS :][:_SUDDEN_RECORDS]))
    rewards = history.series(POLICY, "reward").values[-_RECORDS:]
    first = history.series(POLICY, "reward", opening=True).values[:_RECORDS]
    paid = rewards.mean() - first.mean() > 2 * first.std()
    if now < _LOST and paid and now < _SUDDEN_GROWTH * before:
        return None
    return Finding(
        Severity.WARNING,
        onset(steps, divergences > _FAR / 2),
        "The policy is running away from its reference.",
        f"The KL is {now:.3g} nats a token, up from {before:.3g}. The reward went from "
        f"{first.mean():.3g} to {rewards.mean():.3g}.",
        "Raise beta or lower learning_rate, and read some completions for a hacked reward.",
    )
