"""What a rule says."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Self

from trl_lens.schema.frames import Frame
from trl_lens.schema.tables import FINDINGS


class Severity(StrEnum):
    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"
    """The run has failed, or learns nothing: going on wastes the machine."""

    @property
    def rank(self) -> int:
        return list(Severity).index(self)


class NotCheckedError(Exception):
    """A rule lacks the data to judge. The message says which."""


@dataclass(frozen=True)
class Finding:
    severity: Severity
    step: int
    """The onset, which is at or before the step at which it was found."""
    message: str
    evidence: str
    fix: str
    module: str = ""
    head: int | None = None
    rule: str = ""
    """Filled in by the doctor, which knows the rule's name."""

    @classmethod
    def of(cls, frame: Frame) -> Self:
        texts = {column: entries[0] for column, entries in frame.labels.items()}
        severity, head = Severity(texts.pop("severity")), texts.pop("head")
        return cls(severity, int(frame.steps[0]), head=int(head) if head else None, **texts)

    def frame(self) -> Frame:
        columns = asdict(self)
        return FINDINGS.at(columns.pop("step"), **columns)
