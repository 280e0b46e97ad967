"""Which of its input tokens a loss asks each position to predict."""

import numpy as np

from trl_lens.anatomy.padding import IGNORED_LABEL
from trl_lens.numerics.fingerprints import Integers
from trl_lens.schema.audit import Check, Fact


def alignment_of(ids: Integers, targets: Integers) -> list[Fact]:
    """`targets` are by the position that predicts. Where neighbours are equal, nothing tells."""
    width = min(ids.shape[1] - 2, targets.shape[1])
    if len(ids) != len(targets) or ids.shape[1] - targets.shape[1] not in (0, 1) or width < 1:
        return []
    own, following, beyond = (ids[:, ahead : ahead + width] for ahead in range(3))
    targets = targets[:, :width]
    tells = (targets != IGNORED_LABEL) & (following != own) & (following != beyond)
    found = {Check.LABEL_IS_OWN_TOKEN: own, Check.LABEL_IS_TWO_AHEAD: beyond}
    return [
        Fact(check, np.sum(tells & (targets == tokens)), np.sum(tells))
        for check, tokens in found.items()
    ]
