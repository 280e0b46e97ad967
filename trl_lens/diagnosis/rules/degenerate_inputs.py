"""Images or audio that are nearly constant, or far from the range that their processor gives."""

from trl_lens.diagnosis.finding import Finding, Severity
from trl_lens.diagnosis.history import History
from trl_lens.schema.audit import Check

# A blank image or a silent clip now and then is the data's own.
_SHARE, _LEAST_EXAMPLES = 0.75, 3

_FAULTS = {
    Check.INPUT_CONSTANT: (
        "The inputs are nearly constant, so the model cannot tell them apart.",
        "Images that are already between 0 and 1 need do_rescale=False. For audio, check that the "
        "files decode to samples.",
    ),
    Check.INPUT_OUT_OF_RANGE: (
        "The inputs are far from the range that the model was trained on.",
        "Pass them through the model's processor once, with do_rescale and do_normalize on. Audio "
        "samples must be floats between -1 and 1.",
    ),
}


def judge(history: History) -> Finding | None:
    for check, tally in history.audited(*_FAULTS).items():
        if tally.holds(_SHARE, _LEAST_EXAMPLES):
            message, fix = _FAULTS[check]
            evidence = f"{tally} examples are. In one batch, {tally.detail}."
            return Finding(Severity.WARNING, tally.step, message, evidence, fix)
    return None
