"""How a chart is declared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from trl_lens.views.run_view import RunView
from trl_lens.views.scene import Drawing


@dataclass(frozen=True)
class Chart:
    name: str
    """Such as `gradients/map`. It is the chart's key in W&B, after `lens/`."""
    title: str
    """The question that it answers. `{}` stands for the part."""
    reading: str
    """One line on how to read it."""
    drawing: Drawing
    size: Literal["third", "half", "full", "tall"] = "half"
    parts: Callable[[RunView], Sequence[str]] | None = None
    """It is drawn once for each of these, and not at all if there are none."""
    picks: Mapping[str, str] = field(default_factory=dict)
    """The choice that a click sets, by the axis that names it."""
    compares: Literal["all", "pair"] | None = None
    without_webgl: str = ""


@dataclass(frozen=True)
class Page:
    name: str
    title: str
    charts: Sequence[Chart]
    optional: bool = False
    """Whether it is left out for a run that has none of its charts."""
