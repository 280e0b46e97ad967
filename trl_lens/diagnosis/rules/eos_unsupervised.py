"""End tokens that the model reads and is never taught to write."""

from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.history import History
from trl_lens.schema.tables import SUPERVISION

# A few long examples may all have lost their ends to truncation.
_LEAST_STEPS = 4
_LEAST_END_TOKENS = 8


def judge(history: History) -> Finding | None:
    steps, in_inputs = history.series(SUPERVISION, "end_tokens")
    _, in_labels = history.series(SUPERVISION, "supervised_end_tokens")
    if in_labels.any():
        return None
    if len(steps) < _LEAST_STEPS or in_inputs.sum() < _LEAST_END_TOKENS:
        raise NotCheckedError("The batches have had too few end tokens.")
    return Finding(
        Severity.WARNING,
        int(steps[0]),
        "The end token is never a label, so the model will not learn to stop.",
        f"{len(steps)} steps had {in_inputs.sum():.0f} end tokens as inputs and 0 as labels.",
        "Give the tokenizer a pad_token other than its eos_token, or mask the labels by "
        "attention_mask and not by token. Check that each example ends with the eos_token.",
    )
