"""The history of the loss on one evaluation set."""

from collections import deque
from typing import NamedTuple

LAST = 2
"""This many evaluations in a row have to agree, so that a single one decides nothing."""

# The last evaluations must be this far above the best.
_RISE = 0.05
# Near zero, a rise of a few per cent is nothing. It must also undo this share of what was gained.
_SHARE_OF_GAIN = 0.02


class Evaluation(NamedTuple):
    step: int
    loss: float


class Evaluations:
    def __init__(self, first: Evaluation) -> None:
        self.first = self.best = first
        self.last = deque([first], LAST)
        self.count = 1

    def add(self, evaluation: Evaluation) -> None:
        self.last.append(evaluation)
        self.count += 1
        if evaluation.loss < self.best.loss:
            self.best = evaluation

    @property
    def has_risen(self) -> bool:
        best = self.best.loss
        min_rise = max(_RISE * abs(best), _SHARE_OF_GAIN * (self.first.loss - best))
        return min(evaluation.loss for evaluation in self.last) - best > min_rise
