"""The page that compares runs."""

from dataclasses import replace
from typing import Literal

from trl_lens.views import measures as m
from trl_lens.views.chart import Chart, Group, Page
from trl_lens.views.charts.common import if_rewarded
from trl_lens.views.draw_context import Drawing
from trl_lens.views.drawings.comparison import DepthOverlay, PairMap
from trl_lens.views.drawings.lines import Lines

_BY_DEPTH = "The blocks are ordered from the input, at 0, to the output, at 1."
_SAME_SCALE = "The two maps share a colour scale."


def _overlay(name: str, title: str, reading: str, drawing: Drawing) -> Chart:
    return Chart(f"compare/{name}", title, reading, drawing, scope="overlay")


def _pair(shows: Literal["this", "other", "ratio"], title: str, reading: str) -> Chart:
    size: Literal["full", "half"] = "full" if shows == "ratio" else "half"
    return Chart(f"compare/{shows}", title, reading, PairMap(m.GRADIENT, shows), size, scope="pair")


COMPARE_PAGE = Page(
    "compare",
    "Compare",
    Group.RUNS,
    [
        _overlay("loss", "Loss of each run", "This is the training loss.", Lines((m.LOSS,))),
        _overlay(
            "gradient",
            "Gradient norm of each run",
            "It is measured before clipping.",
            Lines((m.TOTAL_GRADIENT,)),
        ),
        _pair("this", "Gradient norm by layer in the selected run", _SAME_SCALE),
        _pair("other", "Gradient norm by layer in the other run", _SAME_SCALE),
        _pair(
            "ratio",
            "Ratio of the two runs' gradient norms",
            "At 1, one run's gradient is twice the other's. The runs diverge where colour begins.",
        ),
        replace(
            _overlay("reward", "Reward of each run", "This is the mean.", Lines((m.REWARD,))),
            parts=if_rewarded,
        ),
        _overlay(
            "update",
            "Update ratio of each run",
            "It is the norm of one update over the norm of the trainable weights.",
            Lines((m.TOTAL_UPDATE,)),
        ),
        _overlay(
            "gradient_by_depth",
            "Gradient norm by relative depth",
            _BY_DEPTH,
            DepthOverlay(m.GRADIENT),
        ),
        _overlay(
            "write_by_depth",
            "Residual write ratio by relative depth",
            _BY_DEPTH,
            DepthOverlay(m.WRITE_RATIO, (("branch", "block"),)),
        ),
    ],
    least_runs=2,
)
