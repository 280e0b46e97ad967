"""The pages on the inside of the blocks."""

from trl_lens.views import measures as m
from trl_lens.views.chart import Chart, Group, Page
from trl_lens.views.charts.common import BY_POINT, BY_ROW
from trl_lens.views.drawings.depth import Grid, Profile
from trl_lens.views.drawings.lines import Lines
from trl_lens.views.drawings.maps import StepMap


def _member_charts(
    member: str, name: str, measure: m.Measure, subject: str, reading: str
) -> list[Chart]:
    """A grid of the heads or the experts, and the history of one block's."""
    pick = ("branch",) if "branch" in measure.table.columns else ()
    return [
        Chart(
            f"{member}s/{name}",
            f"{subject} by {member}",
            reading,
            Grid(measure, member, pick),
            picks={**BY_ROW, "x": member},
        ),
        Chart(
            f"{member}s/{name}_history",
            f"{subject} over time",
            f"Each line is one {member} of one block. Click a cell of the grid to choose it.",
            Lines((measure,), by=(member,), pick=(*pick, "block")),
        ),
    ]


def _residual_charts(name: str, measure: m.Measure, subject: str, reading: str) -> list[Chart]:
    return [
        Chart(
            f"residuals/{name}",
            f"{subject} by block",
            reading,
            Profile(measure, by=("branch",)),
            "third",
            picks=BY_POINT,
        ),
        Chart(
            f"residuals/{name}_map",
            f"{subject} by block and step",
            "There is a column for each sampled step.",
            StepMap(measure, pick=("branch",)),
            "third",
            picks=BY_ROW,
        ),
        Chart(
            f"residuals/{name}_history",
            f"{subject} of one block's branches",
            "Click a block in either of the other charts to choose it.",
            Lines((measure,), by=("branch",), pick=("block",)),
            "third",
        ),
    ]


HEADS_PAGE = Page(
    "heads",
    "Heads",
    Group.LAYERS,
    [
        *_member_charts(
            "head",
            "gradient",
            m.HEAD_GRADIENT,
            "Gradient norm",
            "It is measured at each head's output.",
        ),
        *_member_charts(
            "head",
            "entropy",
            m.HEAD_ENTROPY,
            "Attention entropy",
            "Near 0, a head attends to one token. Some pretrained heads always do.",
        ),
        *_member_charts(
            "head",
            "logit",
            m.HEAD_LOGIT,
            "Largest attention logit",
            "Attention logits that keep growing often come before a divergence.",
        ),
    ],
)
RESIDUALS_PAGE = Page(
    "residuals",
    "Residuals",
    Group.LAYERS,
    [
        *_residual_charts(
            "write_ratio",
            m.WRITE_RATIO,
            "Write ratio",
            "It is the norm of what is added to the residual stream, over the stream's norm.",
        ),
        *_residual_charts(
            "skip_share",
            m.SKIP_SHARE,
            "Skip connection's gradient share",
            "At 1, all of the gradient goes through the skip connection.",
        ),
        *_residual_charts(
            "influence",
            m.INFLUENCE,
            "Block Influence",
            "It is normal for the first and the last blocks to change the stream most.",
        ),
        *_residual_charts(
            "feature_reuse",
            m.FEATURE_REUSE,
            "Feature reuse",
            "Near 1, a block passes its input on unchanged.",
        ),
        *_residual_charts(
            "activation",
            m.ACTIVATION,
            "Largest activation",
            "float16 overflows at 65,504. A few very large ones are normal in pretrained models.",
        ),
        *_residual_charts(
            "gradient",
            m.STREAM_GRADIENT,
            "Residual stream's gradient norm",
            "It is measured where the stream leaves a block or a branch.",
        ),
    ],
)
EXPERTS_PAGE = Page(
    "experts",
    "Experts",
    Group.LAYERS,
    [
        *_member_charts(
            "expert",
            "tokens",
            m.EXPERT_TOKENS,
            "Share of tokens",
            "A row of one colour means that the router is balanced.",
        ),
        *_member_charts(
            "expert",
            "gradient",
            m.EXPERT_GRADIENT,
            "Gradient norm",
            "It is measured on each expert's weights.",
        ),
    ],
)
