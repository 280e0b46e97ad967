"""The pages on gradients and on the steps that they cause."""

from dataclasses import replace

from trl_lens.views import measures as m
from trl_lens.views.chart import Chart, Page
from trl_lens.views.charts.common import (
    BY_ROW,
    GRADIENT_MAP,
    GRADIENT_NORM,
    LOSS,
    SCALAR,
    STEP_ROWS,
    if_towers,
    line,
    towers,
)
from trl_lens.views.drawings.depth import Flow
from trl_lens.views.drawings.lines import Lines
from trl_lens.views.drawings.maps import StepMap

GRADIENTS_PAGE = Page(
    "gradients",
    "Gradients",
    [
        replace(GRADIENT_MAP, size="full"),
        replace(STEP_ROWS, size="full"),
        Chart(
            "gradients/tower",
            "Where does the gradient go in {}?",
            "One tower's layers, on a colour scale of its own.",
            StepMap(m.GRADIENT),
            parts=towers,
            picks=BY_ROW,
        ),
        Chart(
            "gradients/flow",
            "How does the gradient flow through the model?",
            "Height is strength. A cosine near 1 is a straight descent; below 0 is bouncing.",
            Flow(),
            "full",
        ),
        GRADIENT_NORM,
        replace(LOSS, size="third"),
        SCALAR,
        line(
            "gradients/clipping",
            "How hard is it clipped?",
            "The gradient is multiplied by this. 1 is no clipping.",
            m.CLIP_FACTOR,
        ),
        Chart(
            "gradients/tower_share",
            "Which tower gets the gradient?",
            "The shares sum to 1.",
            Lines((m.TOWER_GRADIENT,), "share", by=("tower",)),
            "third",
            parts=if_towers,
        ),
    ],
)
UPDATES_PAGE = Page(
    "updates",
    "Updates",
    [
        Chart(
            "updates/ratio",
            "Which layers move the most?",
            "The real change of the weights in one step, over their size.",
            StepMap(m.UPDATE_RATIO),
            picks=BY_ROW,
        ),
        Chart(
            "updates/direction",
            "Do successive gradients agree?",
            "The mean over a layer's tensors. Blue is a straight descent; orange is bouncing.",
            StepMap(m.DIRECTION),
            picks=BY_ROW,
        ),
        Chart(
            "updates/changed",
            "Do the updates survive rounding?",
            "The share of weights that a step changed. Low precision rounds small steps away.",
            StepMap(m.CHANGED),
            picks=BY_ROW,
        ),
        Chart(
            "updates/total",
            "How far does the whole model move?",
            "The size of one step, over the size of the trainable weights.",
            Lines((m.TOTAL_UPDATE,)),
        ),
        Chart(
            "updates/total_direction",
            "Is the descent straight?",
            "The cosine between successive gradients of the whole model.",
            Lines((m.TOTAL_DIRECTION,)),
        ),
        Chart(
            "updates/tower_share",
            "Which tower moves?",
            "The shares sum to 1.",
            Lines((m.TOWER_UPDATE,), "share", by=("tower",)),
            parts=if_towers,
        ),
    ],
)
