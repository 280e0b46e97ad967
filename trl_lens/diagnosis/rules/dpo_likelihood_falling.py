"""A policy that wins its pairs by making the chosen answers unlikely too.

The chosen answers' log-probability is below the reference's by 5 nats and by half of its size.
*Plain.* Lower the rate, raise `beta`, or add the `sft` loss.
"""

from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.history import History
from trl_lens.diagnosis.stretches import onset
from trl_lens.schema.tables import PREFERENCES

_RECORDS = 4
# A mild fall is normal. This one is both large in itself and beside where it began.
_LEAST_NATS = 5.0
_LEAST_SHARE = 0.5


def judge(history: History) -> Finding | None:
    steps, rewards = history.series(PREFERENCES, "chosen_reward")
    _, logps = history.series(PREFERENCES, "chosen_logp")
    if len(steps) < _RECORDS or len(logps) != len(steps):
        raise NotCheckedError(f"It needs {_RECORDS} records of rewards/chosen and logps/chosen.")
    if beta := history.number("beta"):
        falls = -rewards / beta
    else:
        # A plain log does not have beta, but its first records stand for the reference.
        start = history.series(PREFERENCES, "chosen_logp", opening=True).values[:3].mean()
        falls = (start - logps) * (rewards < 0)
    references = logps + falls
    fall, reference = falls[-_RECORDS:].mean(), references[-_RECORDS:].mean()
    if not fall > max(_LEAST_NATS, -_LEAST_SHARE * reference):
        return None
    return Finding(
        Severity.WARNING,
        onset(steps, falls > fall / 2),
        "The chosen answers are becoming much less likely, whatever the reward accuracy says.",
        f"Their log-probability is {reference - fall:.1f}, and the reference's {reference:.1f}.",
        "Lower learning_rate or raise beta. In DPO, hold them up with "
        "loss_type=['sigmoid', 'sft'], and drop pairs whose sides are nearly the same.",
    )
