"""The pages on the inside of the blocks."""

from trl_lens.views import measures as m
from trl_lens.views.chart import Chart, Page
from trl_lens.views.charts.common import BY_ROW
from trl_lens.views.drawings.depth import Grid, Profile
from trl_lens.views.drawings.lines import Lines
from trl_lens.views.drawings.maps import StepMap


def _head_charts(
    name: str, measure: m.Measure, titles: tuple[str, str], reading: str
) -> list[Chart]:
    grid = Grid(measure, "head", pick=("branch",))
    history = Lines((measure,), by=("head",), pick=("branch", "block"))
    return [
        Chart(f"heads/{name}", titles[0], reading, grid, picks={**BY_ROW, "x": "head"}),
        Chart(
            f"heads/{name}_history",
            titles[1],
            "The heads of one block. Judge each against its own past.",
            history,
        ),
    ]


def _residual_charts(
    name: str, measure: m.Measure, subject: str, title: str, reading: str
) -> list[Chart]:
    return [
        Chart(f"residuals/{name}", title, reading, Profile(measure, by=("branch",))),
        Chart(
            f"residuals/{name}_map",
            f"How did {subject} change?",
            "A row for each block, and a column for each sampled step.",
            StepMap(measure, pick=("branch",)),
            picks=BY_ROW,
        ),
    ]


HEADS_PAGE = Page(
    "heads",
    "Heads",
    [
        *_head_charts(
            "gradient",
            m.HEAD_GRADIENT,
            ("Which heads are learning?", "How did their gradients change?"),
            "The gradient at each head's output. Click a head for its history.",
        ),
        *_head_charts(
            "entropy",
            m.HEAD_ENTROPY,
            ("Which heads are sharp?", "Is a head's attention collapsing?"),
            "Near 0, a head looks at one token. Some pretrained heads always do.",
        ),
        *_head_charts(
            "logit",
            m.HEAD_LOGIT,
            ("Which heads have large logits?", "Are the logits growing?"),
            "Attention logits that keep growing come before a divergence.",
        ),
    ],
)
RESIDUALS_PAGE = Page(
    "residuals",
    "Residuals",
    [
        *_residual_charts(
            "write_ratio",
            m.WRITE_RATIO,
            "the write ratio",
            "How much does each block write?",
            "Forward: what a block or branch adds to the stream, over what was there.",
        ),
        *_residual_charts(
            "skip_share",
            m.SKIP_SHARE,
            "the skip path's share",
            "Does the gradient take the skip path?",
            "Backward: at 1 all of it goes around the block, and the rest goes through.",
        ),
        *_residual_charts(
            "influence",
            m.INFLUENCE,
            "the blocks' influence",
            "Which blocks turn the stream?",
            "Block Influence. It is normal for the first and last blocks to lead.",
        ),
        *_residual_charts(
            "feature_reuse",
            m.FEATURE_REUSE,
            "the reuse of features",
            "How much of the output was already there?",
            "Near 1, a block passes its input on.",
        ),
        *_residual_charts(
            "activation",
            m.ACTIVATION,
            "the largest activation",
            "How large do activations get?",
            "float16 ends at 65,504. A few massive ones are normal in pretrained models.",
        ),
        *_residual_charts(
            "gradient",
            m.STREAM_GRADIENT,
            "the stream's gradient",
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
            "An even row is a balanced router. Click an expert for its history.",
            Grid(m.EXPERT_TOKENS, "expert"),
            picks={**BY_ROW, "x": "expert"},
        ),
        Chart(
            "experts/gradient",
            "Which experts are learning?",
            "The gradient of each expert's weights.",
            Grid(m.EXPERT_GRADIENT, "expert"),
            picks={**BY_ROW, "x": "expert"},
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
