"""The audit's counts, added up over the steps."""

from dataclasses import dataclass

from trl_lens.schema.frames import Frame

AUDIT_RULES = {
    "special-tokens": "special tokens",
    "eos-unsupervised": "end tokens",
    "labels-misaligned": "label alignment",
    "wrong-tokens-supervised": "loss masks",
    "attention-leak": "attention masks",
    "input-ignored": "use of the inputs",
    "degenerate-inputs": "input ranges",
    "softmax-twice": "the loss's inputs",
    "untrained-weights": "loaded and saved weights",
    "reference-mismatch": "reference model",
    "schedule-idle": "schedule",
    "conflicting-settings": "settings",
}
"""The rules that judge a run's set-up, and what each looks at."""


@dataclass
class Tally:
    step: int = 0
    found: float = 0
    among: float = 0
    detail: str = ""

    def holds(self, share: float, least: int = 1) -> bool:
        """Whether at least `least` items, and at least this `share` of all, have the fault."""
        return self.found >= max(least, share * self.among)

    def __str__(self) -> str:
        return f"{self.found:,.0f} of {self.among:,.0f}"


def add_to(tallies: dict[str, Tally], frame: Frame, index: int) -> None:
    counts = (frame.column(name)[index].tolist() for name in ("found", "among"))
    for check, detail, found, among in zip(
        frame.labels["check"], frame.labels["detail"], *counts, strict=True
    ):
        tally = tallies.setdefault(check, Tally(int(frame.steps[index])))
        tally.found, tally.among = tally.found + found, tally.among + among
        tally.detail = tally.detail or (detail if found else "")
