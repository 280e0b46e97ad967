"""A few rows that are unlike the rest, both in their tokens and to the model.

Among the last 4,096 rows, a few lie 6 robust standard deviations out in rarity or repetition, and 3
in their loss or in the other. Three such rows are a warning, and fewer a remark. Read them with
`trl-lens rows`.
"""

import numpy as np

from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.history import History

_LEAST_USES = 100
# In standard deviations: far out in its tokens, and out in its loss in either direction.
_FAR, _OUT = 6.0, 3.0
# In nats, and as a share of the row.
_MUCH_RARER, _MOSTLY_REPEATED = 1.0, 0.6
_SEVERAL, _MOST_NAMED = 3, 10
# More than this share is a part of the data, not an accident.
_FEW = 0.08


def judge(history: History) -> Finding | None:
    if len(uses := history.uses) < _LEAST_USES:
        raise NotCheckedError(f"It needs {_LEAST_USES} recorded rows.")
    rarity, repetition, loss = map(uses.deviations, ("rarity", "repetition", "loss"))
    is_rare = (rarity > _FAR) & (uses["rarity"] - uses.usual("rarity") > _MUCH_RARER)
    repeats = (repetition > _FAR) & (uses["repetition"] > _MOSTLY_REPEATED)
    # A label an example says little about whether its text is junk.
    is_odd_to_the_model = (np.abs(loss) > _OUT) | np.isfinite(uses["label"])
    odd = np.flatnonzero((is_rare & repeats) | ((is_rare | repeats) & is_odd_to_the_model))
    if not odd.size or odd.size > _FEW * len(uses):
        return None
    worst_first = odd[np.argsort(-np.hypot(rarity, repetition)[odd])]
    names = list(dict.fromkeys(map(uses.name_of, worst_first)))
    kinds = ["have tokens that are rare in this data"] * bool(is_rare[odd].any())
    kinds += ["repeat themselves"] * bool(repeats[odd].any())
    examples = len(np.unique(uses.identities))
    return Finding(
        Severity.WARNING if len(names) >= _SEVERAL else Severity.INFO,
        int(uses.steps[odd[0]]),
        "A few rows are unlike the rest, and may be junk.",
        f"{len(names)} of {examples:,} rows {' or '.join(kinds)}: "
        f"{', '.join(names[:_MOST_NAMED])}.",
        "Read them with trl-lens rows PATH --data FILE, and drop those that are junk.",
    )
