"""The page that sets runs against each other."""

from typing import Literal

from trl_lens.views import measures as m
from trl_lens.views.chart import Chart, Page
from trl_lens.views.drawings.comparison import DepthOverlay, PairMap
from trl_lens.views.drawings.lines import Lines, Scalar
from trl_lens.views.scene import Drawing

_BY_DEPTH = "Blocks from the input, at 0, to the output, at 1."
_SAME_SCALE = "The two maps share a colour scale."


def _overlay(name: str, title: str, reading: str, drawing: Drawing) -> Chart:
    return Chart(f"compare/{name}", title, reading, drawing, compares="all")


def _pair(shows: Literal["this", "other", "ratio"], title: str, reading: str) -> Chart:
    size: Literal["full", "half"] = "full" if shows == "ratio" else "half"
    return Chart(
        f"compare/{shows}", title, reading, PairMap(m.GRADIENT, shows), size, compares="pair"
    )


COMPARE_PAGE = Page(
    "compare",
    "Compare",
    [
        _overlay("loss", "Which run learns fastest?", "Every step's loss.", Lines((m.LOSS,))),
        _overlay(
            "gradient",
            "Whose gradient is calm?",
            "The whole norm, before clipping.",
            Lines((m.TOTAL_GRADIENT,)),
        ),
        _pair("this", "Where does the gradient go in this run?", _SAME_SCALE),
        _pair("other", "Where does it go in the other?", _SAME_SCALE),
        _pair(
            "ratio", "Where do the two runs part?", "At 1, one run's gradient is twice the other's."
        ),
        _overlay("scalar", "What did the trainers log?", "Any of their scalars.", Scalar()),
        _overlay(
            "update",
            "Whose steps are larger?",
            "One step, over the size of the trainable weights.",
            Lines((m.TOTAL_UPDATE,)),
        ),
        _overlay(
            "gradient_by_depth",
            "How deep does each gradient reach?",
            _BY_DEPTH,
            DepthOverlay(m.GRADIENT),
        ),
        _overlay(
            "write_by_depth",
            "Which blocks write the most?",
            _BY_DEPTH,
            DepthOverlay(m.WRITE_RATIO, (("branch", "block"),)),
        ),
    ],
)
