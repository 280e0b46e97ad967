"""The pages on the inside of the blocks."""

from trl_lens.views import measures as m
from trl_lens.views.chart import Chart, Page
from trl_lens.views.charts.common import BY_ROW
from trl_lens.views.drawings.depth import Grid, Profile
from trl_lens.views.drawings.lines import Lines
from trl_lens.views.drawings.maps import StepMap


def _head_charts(name: str, measure: m.Measure, title: str, reading: str) -> tuple[Chart, Chart]:
    grid = Grid(measure, "head", pick=("branch",))
    history = Lines((measure,), by=("head",), pick=("branch", "block"))
    return (
        Chart(f"heads/{name}", title, reading, grid, "third", picks={**BY_ROW, "x": "head"}),
        Chart(
            f"heads/{name}_history",
            f"How did the heads' {measure.label} change?",
            "A line for each head of one block. Judge a head against its own past.",
            history,
            "third",
        ),
    )


def _residual_charts(name: str, measure: m.Measure, title: str, reading: str) -> list[Chart]:
    return [
        Chart(f"residuals/{name}", title, reading, Profile(measure, by=("branch",))),
        Chart(
            f"residuals/{name}_map",
            "How did that change in training?",
            f"{measure.label}, for each block and sampled step.",
            StepMap(measure, pick=("branch",)),
            picks=BY_ROW,
        ),
    ]


_HEADS = [
    _head_charts(
        "gradient",
        m.HEAD_GRADIENT,
        "Which heads are learning?",
        "The gradient at each head's output. Click a head for its history.",
    ),
    _head_charts(
        "entropy",
        m.HEAD_ENTROPY,
        "Which heads are sharp?",
        "Near 0, a head looks at one token. Some pretrained heads always do.",
    ),
    _head_charts(
        "logit",
        m.HEAD_LOGIT,
        "Whose logits are growing?",
        "Attention logits that keep growing come before a divergence.",
    ),
]

HEADS_PAGE = Page(
    "heads", "Heads", [*(grid for grid, _ in _HEADS), *(history for _, history in _HEADS)]
)
RESIDUALS_PAGE = Page(
    "residuals",
    "Residuals",
    [
        *_residual_charts(
            "write_ratio",
            m.WRITE_RATIO,
            "How much does each block write?",
            "Forward: what a block or branch adds to the stream, over what was there.",
        ),
        *_residual_charts(
            "skip_share",
            m.SKIP_SHARE,
            "Does the gradient take the skip path?",
            "Backward: at 1 all of it goes around the block, and the rest goes through.",
        ),
        *_residual_charts(
            "influence",
            m.INFLUENCE,
            "Which blocks turn the stream?",
            "Block Influence. It is normal for the first and last blocks to lead.",
        ),
        *_residual_charts(
            "feature_reuse",
            m.FEATURE_REUSE,
            "How much of the output was already there?",
            "Near 1, a block passes its input on.",
        ),
        *_residual_charts(
            "activation",
            m.ACTIVATION,
            "How large do activations get?",
            "float16 ends at 65,504. A few massive ones are normal in pretrained models.",
        ),
        *_residual_charts(
            "gradient",
            m.STREAM_GRADIENT,
            "Does the gradient reach the early blocks?",
            "Backward: its norm on the stream, where that leaves a block or branch.",
        ),
    ],
)
EXPERTS_PAGE = Page(
    "experts",
    "Experts",
    [
        Chart(
            "experts/tokens",
            "Do all experts get tokens?",
            "An even row is a balanced router. Click a row for its history.",
            Grid(m.EXPERT_TOKENS, "expert"),
            picks=BY_ROW,
        ),
        Chart(
            "experts/gradient",
            "Which experts are learning?",
            "The gradient of each expert's weights.",
            Grid(m.EXPERT_GRADIENT, "expert"),
            picks=BY_ROW,
        ),
        Chart(
            "experts/tokens_history",
            "Is the router collapsing?",
            "A line for each expert of one block.",
            Lines((m.EXPERT_TOKENS,), by=("expert",), pick=("block",)),
        ),
        Chart(
            "experts/gradient_history",
            "How did their gradients change?",
            "A line for each expert of one block.",
            Lines((m.EXPERT_GRADIENT,), by=("expert",), pick=("block",)),
        ),
    ],
)
