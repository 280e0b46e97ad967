"""Says which batch an incident had, and which rows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trl_lens.diagnosis.history import History

_MOST_QUOTED, _MOST_NAMED = 200, 8
_STANDS_OUT = 3


def which_batch(incident: Mapping[str, Any]) -> str:
    """Sentences to append, or `""` if the batch is not known."""
    if not incident.get("fingerprint"):
        return ""
    epoch, rows, text = (incident.get(column, "") for column in ("epoch", "worst_rows", "text"))
    when = f" (epoch {epoch:.3f})" if epoch != "" and math.isfinite(epoch) else ""
    said = (
        f" It was micro-batch {incident['micro_batch']} of step {incident['step']}{when}, with "
        f"fingerprint {incident['fingerprint']}."
    )
    if in_dataset := incident.get("rows"):
        said += f" Most of its gradient came from dataset rows: {in_dataset.replace(' ', ', ')}."
    elif rows:
        said += f" Its worst rows: {rows.replace(' ', ', ')}."
    return said + (f" Text: {text[:_MOST_QUOTED]!r}" if text else "")


def which_rows(history: History, step: int) -> str:
    """A sentence to append on the rows of a recent step, or `""` if they are not known."""
    uses = history.uses
    if not (own := np.flatnonzero((uses.steps == step) & np.isfinite(uses["row"]))).size:
        return ""
    deviations = [uses.deviations(name)[own].clip(0) for name in ("loss", "rarity", "repetition")]
    scores = np.linalg.norm(deviations, axis=0)
    order = np.argsort(-scores, kind="stable")
    if (odd := order[scores[order] > _STANDS_OUT]).size:
        what, named = "The step's unusual rows of the dataset", odd
    else:
        what, named = "The step's rows of the dataset, none of them unusual", order
    more = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
    return f" {what}: {', '.join(map(uses.name_of, own[named[:_MOST_NAMED]]))}{more}."
