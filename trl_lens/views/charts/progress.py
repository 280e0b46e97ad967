"""The pages on where a run is and where it is heading."""

from dataclasses import replace

from trl_lens.views import measures as m
from trl_lens.views.chart import Chart, Page
from trl_lens.views.charts.common import GRADIENT_MAP, LOSS, RATE, REWARD, STEP_ROWS, SURFACE, line
from trl_lens.views.drawings.lines import Lines, Scalar, scalar_names
from trl_lens.views.drawings.rates import RateCurves
from trl_lens.views.drawings.surfaces import AlongPath, Surface

OVERVIEW_PAGE = Page(
    "overview", "Overview", [SURFACE, REWARD, LOSS, GRADIENT_MAP, replace(STEP_ROWS, size="full")]
)
SURFACE_PAGE = Page(
    "surface",
    "Surface",
    [
        SURFACE,
        Chart(
            "surface/contours",
            "How does it look from above?",
            "Close lines are steep ground. Dots were evaluated; the rest is interpolated.",
            Surface(flat=True),
            "tall",
        ),
        Chart(
            "surface/path_loss",
            "Is the surface true to the path?",
            "Where the true loss leaves the line, the path has left the plane.",
            AlongPath("loss"),
        ),
        Chart(
            "surface/off_plane",
            "How far is the path from the plane?",
            "The picture holds where the distance off the plane is the smaller one.",
            AlongPath("distance"),
        ),
    ],
)
CONVERGENCE_PAGE = Page(
    "convergence",
    "Convergence",
    [
        REWARD,
        LOSS,
        Chart(
            "convergence/rate_probe",
            "Would longer steps help?",
            "A lowest point far to the right asks for a higher rate; one below 0, a lower.",
            RateCurves(),
        ),
        RATE,
        line(
            "convergence/curvature",
            "How sharp is the ground?",
            "The ends of the Hessian's spectrum. A negative bottom is a way down.",
            m.SHARPEST,
            m.FLATTEST,
            axis="eigenvalue",
        ),
        line(
            "convergence/stability",
            "How near is the edge of stability?",
            "Full-batch training settles at the edge, and noisy training below it.",
            m.STABILITY,
            m.STABILITY_LIMIT,
        ),
    ],
)
MACHINE_PAGE = Page(
    "machine",
    "Machine",
    [
        Chart(
            "machine/time",
            "What does a step take, and what does the lens cost?",
            "The lens's peaks are its probes.",
            Lines((m.STEP_SECONDS, m.LENS_SECONDS), "seconds"),
        ),
        Chart(
            "machine/throughput",
            "Is training keeping its speed?",
            "Without the lens's own time.",
            Lines((m.THROUGHPUT,)),
        ),
        Chart(
            "machine/memory",
            "Is memory growing?",
            "A steady climb is a leak.",
            Lines((m.HOST_MEMORY, m.DEVICE_MEMORY), "memory (GiB)"),
        ),
        Chart(
            "machine/tokens",
            "How many tokens carry a label?",
            "Only supervised tokens count in the loss.",
            Lines((m.TOKENS, m.SUPERVISED), "tokens a step"),
        ),
    ],
)
SCALARS_PAGE = Page(
    "scalars", "Scalars", [Chart("scalars/each", "{}", "", Scalar(), "third", parts=scalar_names)]
)
