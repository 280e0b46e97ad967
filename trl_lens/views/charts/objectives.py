"""The page on the terms of the loss and on policy updates."""

from dataclasses import replace

from trl_lens.schema import tables
from trl_lens.views import measures as m
from trl_lens.views.chart import Chart, Page
from trl_lens.views.charts.common import (
    REWARD,
    line,
)
from trl_lens.views.drawings.depth import Profile
from trl_lens.views.drawings.lines import Lines

_WHOLE_MODEL = (("block", tables.WHOLE_MODEL),)

OBJECTIVES_PAGE = Page(
    "objectives",
    "Objectives",
    [
        Chart(
            "objectives/norms",
            "Which term of the loss leads?",
            "The gradient of each term alone, over the whole model.",
            Lines((m.TERM_GRADIENT,), by=("term",), where=_WHOLE_MODEL),
        ),
        Chart(
            "objectives/cosines",
            "Do the terms pull the same way?",
            "Below 0, two terms' gradients oppose each other.",
            Lines((m.TERM_COSINE,), by=("term", "other"), where=_WHOLE_MODEL),
        ),
        Chart(
            "objectives/norms_by_block",
            "Where does each term act?",
            "The gradient of each term alone, by block.",
            Profile(m.TERM_GRADIENT, by=("term",)),
        ),
        Chart(
            "objectives/cosines_by_block",
            "Where do the terms conflict?",
            "The cosine between two terms' gradients, by block.",
            Profile(m.TERM_COSINE, by=("term", "other")),
        ),
        replace(REWARD, size="third"),
        line("policy/kl", "How far has the policy drifted?", "From the reference model.", m.KL),
        line(
            "policy/update",
            "How large are the policy's steps?",
            "Read it beside the KL and the clipped share.",
            m.POLICY_UPDATE,
        ),
        line(
            "policy/clipped",
            "How often is the objective clipped?",
            "A clipped token gives no gradient.",
            m.CLIPPED,
        ),
        line(
            "policy/entropy",
            "Is the policy still exploring?",
            "Entropy falls in every run. Worry if the reward has stopped rising.",
            m.POLICY_ENTROPY,
        ),
        line(
            "policy/tied",
            "Do the rewards tell completions apart?",
            "A group whose rewards are all equal gives no gradient.",
            m.TIED,
        ),
        line(
            "preferences/rewards",
            "Are the chosen answers gaining?",
            "The margin can grow while the chosen answers get less likely.",
            m.CHOSEN_REWARD,
            m.MARGIN,
            axis="implicit reward",
        ),
    ],
)
