"""The cells of a chart that is a table."""

import math

from trl_lens.views.figures import brief
from trl_lens.views.wire import Span

Cell = list[Span]


def text_cell(text: object) -> Cell:
    return [Span(str(text))]


def number_cell(number: float | None, digits: int = 3) -> Cell:
    if number is None or math.isnan(number):
        return [Span("")]
    return [Span(brief(number, digits), value=float(f"{number:.7g}"))]


def step_cell(step: int) -> Cell:
    return [Span(f"{step:,}", value=step, step=step)]
