"""A run's charts as figures that stand alone, each with its own title, for W&B."""

import json
import textwrap
from collections.abc import Iterator, Sequence

from trl_lens.schema import tables
from trl_lens.views.chart import Chart
from trl_lens.views.charts import CHARTS
from trl_lens.views.dashboard import Dashboard
from trl_lens.views.figures import Json, text
from trl_lens.views.wire import Panel, Query, to_json

_LINE_PIXELS = 16
_LETTERS_IN_A_LINE = 80

# W&B overlays runs and draws the trainer's scalars itself.
_OF_ONE_RUN = [
    chart
    for chart in CHARTS.values()
    if chart.scope == "run" and chart.drawing.table is not tables.METRICS
]


def standalone_figures(
    dashboard: Dashboard, name: str, charts: Sequence[Chart] = _OF_ONE_RUN
) -> Iterator[tuple[str, Json]]:
    """Each of the charts that the run has data for, by its key."""
    run = dashboard.runs[name]
    for chart in charts:
        for part in chart.parts_in(run):
            panel = dashboard.panel(chart.name, Query([name], part=part))
            panels = {part: panel}
            # Nothing can be chosen in W&B, so each plane and each branch gets a panel.
            for choice in (c for c in panel.choices if c.key in ("plane", "branch")):
                for option in (o for o in choice.options if o != choice.chosen):
                    query = Query([name], part=part, choices={choice.key: option})
                    panels[option] = dashboard.panel(chart.name, query)
            for suffix, each in panels.items():
                if each.figure:
                    yield f"{chart.name}_{suffix}".rstrip("_"), _titled(chart, part, each)


def _titled(chart: Chart, part: str, panel: Panel) -> Json:
    figure: Json = json.loads(to_json(panel.figure))
    shown = [f"{c.key} {c.chosen}" for c in panel.choices if c.key != "surface"]
    shown += [] if panel.step is None else [f"step {panel.step:,}"]
    remarks = [chart.reading, *panel.notes, f"Shown: {', '.join(shown)}." if shown else ""]
    lines = [text(line) for line in textwrap.wrap(" ".join(remarks), _LETTERS_IN_A_LINE)]
    small = "".join(f'<br><span style="font-size: 11px">{line}</span>' for line in lines)
    layout = figure["layout"]
    layout["title"] = {
        "text": f"<b>{text(chart.title.format(part))}</b>{small}",
        "font": {"size": 13},
        "x": 0.01,
        "xanchor": "left",
        "y": 1,
        "yanchor": "top",
        "pad": {"t": 18},
    }
    layout["margin"]["t"] += _LINE_PIXELS * (len(lines) + 2)
    layout["margin"]["autoexpand"] = True
    layout["template"] = {"layout": {"font": {"size": 11}}}
    for axis in ("xaxis", "yaxis"):
        layout.get(axis, {}).pop("fixedrange", None)
    # An old plotly writes 0.2 and 20 alike as 2 on a logarithmic axis, unless it has a format.
    if layout.get("yaxis", {}).get("type") == "log":
        layout["yaxis"] |= {"tickformat": ".3~g", "nticks": 4}
    return figure
