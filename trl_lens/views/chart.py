"""How a chart is declared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from trl_lens.views.draw_context import Drawing
from trl_lens.views.run_view import RunView
from trl_lens.views.wire import Scope

_MAX_PARTS = 200


@dataclass(frozen=True)
class Chart:
    name: str
    """Such as `gradients/map`. It is the chart's key in a tracker, after `lens/`."""
    title: str
    """It names what is shown. `{}` stands for the part."""
    reading: str
    """One line on how to read it."""
    drawing: Drawing
    size: Literal["third", "half", "full", "tall"] = "half"
    parts: Callable[[RunView], Sequence[str]] | None = None
    """It is drawn once for each of these, and not at all if there are none."""
    picks: Mapping[str, str] = field(default_factory=dict)
    """The choice that a click sets, by the attribute of the point that names it."""
    leads_to: str = ""
    """The chart that shows more of the block that a click has chosen."""
    scope: Scope = "run"
    without_webgl: str = ""

    def parts_in(self, run: RunView) -> list[str]:
        """The parts that `run` has data for."""
        if self.parts:
            return list(self.parts(run))[:_MAX_PARTS]
        return [""] if self.scope == "overlay" or run.has(self.drawing.table) else []


class Group(StrEnum):
    HEALTH = "Is it healthy?"
    LEARNING = "Is it learning?"
    DATA = "What is it trained on?"
    LAYERS = "Which layer?"
    RUNS = "Which run is better?"


@dataclass(frozen=True)
class Page:
    name: str
    title: str
    group: Group
    charts: Sequence[Chart]
    optional: bool = False
    """Whether only some kinds of run have it, so that its absence needs no explanation."""
    least_runs: int = 1
