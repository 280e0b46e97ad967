"""A generator, such as vLLM, whose log-probabilities are not the trainer's.

The generator's log-probabilities, such as vLLM's, differ from the trainer's by 0.05 nats a token
for a remark and by 0.1 for a warning. *Plain.* Give it the trainer's weights, dtype and
temperature.
"""

import numpy as np

from trl_lens.diagnosis.finding import Finding, Severity
from trl_lens.diagnosis.history import History
from trl_lens.diagnosis.stretches import onset
from trl_lens.schema.tables import POLICY

_RECORDS = 3
# In nats a token. Different kernels in bf16 differ by a few hundredths.
_NOTABLE, _LARGE = 0.05, 0.1


def judge(history: History) -> Finding | None:
    steps, gaps = history.series(POLICY, "sampler_gap")
    if len(steps) < _RECORDS or not (now := float(np.median(gaps[-_RECORDS:]))) >= _NOTABLE:
        return None
    first = history.series(POLICY, "sampler_gap", opening=True).values[0]
    cause = (
        "It has grown, so check that the generator gets the new weights after each step."
        if now > 2 * first
        else "Give the generator the trainer's weights, dtype and temperature."
    )
    return Finding(
        Severity.WARNING if now >= _LARGE else Severity.INFO,
        onset(steps, gaps >= _NOTABLE),
        "The completions are sampled from another policy than the one that is trained.",
        f"Their log-probabilities differ by {now:.2g} nats a token, and began at {first:.2g}.",
        f"{cause} Keep vllm_importance_sampling_correction on.",
    )
