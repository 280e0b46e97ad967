"""Reads the loss along the direction of travel, which the rate probe measured."""

from dataclasses import dataclass

import numpy as np

from trl_lens.diagnosis.history import History
from trl_lens.schema.frames import Floats
from trl_lens.schema.tables import RATE_PROBE, WHOLE_MODEL


@dataclass(frozen=True)
class Reading:
    """The loss at `w + k D`, where `D` is the last ten steps' displacement."""

    step: int
    multiples: Floats
    losses: Floats

    @property
    def best(self) -> float:
        """The `k` with the lowest loss. Of equals, the one nearest 0."""
        losses = np.nan_to_num(self.losses, nan=np.inf)
        return float(self.multiples[np.lexsort((np.abs(self.multiples), losses))[0]])

    @property
    def never_turns(self) -> bool:
        return self.best == float(self.multiples.max())

    def at(self, multiple: float) -> float:
        return float(np.interp(multiple, self.multiples, self.losses))


def readings(history: History, count: int, group: str = WHOLE_MODEL) -> list[Reading]:
    """The last `count` probes, the oldest first."""
    frame = history.recent(RATE_PROBE, count)
    rows = np.array(frame.labels["group"]) == group
    return [
        Reading(int(step), multiples[rows], losses[rows])
        for step, multiples, losses in zip(
            frame.steps, frame.column("k"), frame.column("loss"), strict=True
        )
    ]


def rates_to_try(history: History, least: float, most: float) -> str:
    """Advice to multiply the rate by between `least` and `most`."""
    rate = max(history.peak_rate, history.number(history.rate_setting) or 0)
    span = f"between {rate * least:.1g} and {rate * most:.1g}"
    return f"Set {history.rate_setting} {span}, in place of {rate:.2g}."


def groups_that_differ(history: History) -> str:
    """Sentences on the groups of layers that want another rate than the rest, or `""`."""
    if not history.has(RATE_PROBE):
        return ""
    groups = dict.fromkeys(history.recent(RATE_PROBE, 1).labels["group"])
    # One batch can mislead, so two probes must agree.
    bests = {group: [r.best for r in readings(history, 2, group)] for group in groups}
    whole = bests.pop(WHOLE_MODEL)
    if len(whole) < 2:
        return ""
    slow = [group for group, ks in bests.items() if min(ks) >= 8 and max(whole) <= 1]
    fast = [group for group, ks in bests.items() if max(ks) < 0 and min(whole) >= 1]
    return "".join(
        f" In a parameter group of their own, these could take a {change} rate: {', '.join(found)}."
        for change, found in (("higher", slow), ("lower", fast))
        if found
    )
