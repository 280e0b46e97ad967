"""Labels that do not line up with the tokens, for the loss that is computed from them.

80% of the targets are the position's own token, or the one after the next. transformers' causal
models shift the labels themselves, and a loss of your own has to. Or a token classifier's labels
have no gap and end before the text does, as when there is one for each word: align them with
`word_ids()`.
"""

from trl_lens.diagnosis.finding import Finding, Severity
from trl_lens.diagnosis.history import History
from trl_lens.schema.audit import Check

# A masked language model is shown a tenth of its answers by design.
_SHARE, _LEAST_LABELS = 0.8, 8

_FAULTS = {
    Check.LABEL_IS_TWO_AHEAD: (
        "The labels are shifted twice, so the model learns to predict the token after the next.",
        "targets are the token two places on",
        "Set labels equal to input_ids: the model's loss shifts them itself. If the collator has "
        "to shift them, pass them as shift_labels.",
    ),
    Check.LABEL_IS_OWN_TOKEN: (
        "Each position is asked for the token that it is given, so the model learns to copy.",
        "targets are the position's own input",
        "In a loss of your own, compare logits[:, :-1] with labels[:, 1:]. For an encoder-decoder "
        "model, leave out decoder_input_ids. For a masked model, set mlm=True in the collator.",
    ),
    Check.LABELS_END_EARLY: (
        "The labels seem to be one for each word, but are put on the tokens one by one.",
        "examples with unlabelled tokens have them all at the end",
        "Put each word's label on its first token, with the encoding's word_ids(), and -100 on "
        "its other tokens.",
    ),
}


def judge(history: History) -> Finding | None:
    for check, tally in history.audited(*_FAULTS).items():
        if tally.holds(_SHARE, _LEAST_LABELS):
            message, what, fix = _FAULTS[check]
            return Finding(Severity.WARNING, tally.step, message, f"{tally} {what}.", fix)
    return None
