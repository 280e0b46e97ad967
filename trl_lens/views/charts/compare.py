"""The page that sets runs against each other."""

from dataclasses import replace

from trl_lens.views import measures as m
from trl_lens.views.chart import Chart, Page
from trl_lens.views.charts.common import (
    SCALAR,
)
from trl_lens.views.drawings.comparison import DepthOverlay, PairMap
from trl_lens.views.drawings.lines import Lines

COMPARE_PAGE = Page(
    "compare",
    "Compare",
    [
        Chart(
            "compare/loss",
            "Which run learns fastest?",
            "Every step's loss.",
            Lines((m.LOSS,)),
            "third",
            compares="all",
        ),
        Chart(
            "compare/gradient",
            "Whose gradient is calm?",
            "The whole norm, before clipping.",
            Lines((m.TOTAL_GRADIENT,)),
            "third",
            compares="all",
        ),
        replace(SCALAR, name="compare/scalar", title="What did the trainers log?", compares="all"),
        Chart(
            "compare/this",
            "Where does the gradient go in this run?",
            "On one colour scale with its neighbour.",
            PairMap(m.GRADIENT, "this"),
            "third",
            compares="pair",
        ),
        Chart(
            "compare/other",
            "And in the other?",
            "On one colour scale with its neighbour.",
            PairMap(m.GRADIENT, "other"),
            "third",
            compares="pair",
        ),
        Chart(
            "compare/ratio",
            "Where do the two part?",
            "At 1, one gradient is twice the other.",
            PairMap(m.GRADIENT, "ratio"),
            "third",
            compares="pair",
        ),
        Chart(
            "compare/update",
            "Whose steps are larger?",
            "One step, over the size of the trainable weights.",
            Lines((m.TOTAL_UPDATE,)),
            "third",
            compares="all",
        ),
        Chart(
            "compare/gradient_by_depth",
            "How deep does each gradient reach?",
            "Blocks from the input at 0 to the output at 1.",
            DepthOverlay(m.GRADIENT),
            "third",
            compares="all",
        ),
        Chart(
            "compare/write_by_depth",
            "Which blocks write the most?",
            "Blocks from the input at 0 to the output at 1.",
            DepthOverlay(m.WRITE_RATIO, (("branch", "block"),)),
            "third",
            compares="all",
        ),
    ],
)
