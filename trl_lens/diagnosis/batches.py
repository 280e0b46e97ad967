"""Says which batch an incident had."""

import math
from collections.abc import Mapping
from typing import Any

_MOST_QUOTED = 200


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
    said += f" Its worst rows: {rows.replace(' ', ', ')}." if rows else ""
    return said + (f" Text: {text[:_MOST_QUOTED]!r}" if text else "")
