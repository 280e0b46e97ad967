"""The panels that a report holds, since it has no server to ask."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np

from trl_lens.views.chart import Chart
from trl_lens.views.charts import CHARTS
from trl_lens.views.dashboard import Dashboard
from trl_lens.views.details import parts_of
from trl_lens.views.wire import MOST_RUNS, Archive, Entry, Panel, Query, to_json

# Every chart is included once. Other steps and choices follow while the JSON is below this size,
# of which compression leaves about a third.
_BUDGET_BYTES = 7_000_000
_CURSOR_STOPS = 8
_MOST_SURFACES = 6


def archive_of(dashboard: Dashboard) -> Archive:
    entries: list[Entry] = []
    variants: list[Iterator[Entry]] = []
    size = 0
    for chart, query in _queries(dashboard):
        panel = dashboard.panel(chart.name, query)
        entry = Entry(
            chart.name, query.part, "" if chart.compares == "all" else query.runs[0], panel
        )
        entries.append(entry)
        variants.append(_variants(dashboard, entry, query))
        size += len(to_json(entry))
    # In turns, so that the budget is not spent on one chart.
    for variant in filter(None, chain.from_iterable(zip_longest(*variants))):
        if (size := size + len(to_json(variant))) > _BUDGET_BYTES:
            break
        entries.append(variant)
    details = [dashboard.details(name) for name in dashboard.runs]
    return Archive(dashboard.index(), details, entries)


def _queries(dashboard: Dashboard) -> Iterator[tuple[Chart, Query]]:
    names, overlaid = list(dashboard.runs), set()
    for name, run in dashboard.runs.items():
        runs = [name, *(other for other in names if other != name)][:MOST_RUNS]
        for chart in CHARTS.values():
            for part in parts_of(chart, run) if chart.name not in overlaid else ():
                yield chart, Query(runs, part=part)
                if chart.compares == "all":
                    overlaid.add(chart.name)


def _variants(dashboard: Dashboard, entry: Entry, query: Query) -> Iterator[Entry]:
    """The same chart with each of its choices changed, then at other steps."""
    chart = CHARTS[entry.chart]
    queries = [replace(query, choices=choices) for choices in _other_choices(entry.panel)]
    if chart.drawing.follows == "cursor" and entry.panel.step:
        run = dashboard.runs[query.runs[0]]
        stops = np.linspace(0, entry.panel.step, _CURSOR_STOPS, endpoint=False).tolist()
        steps = {run.step_near(chart.drawing.table, int(stop)) or 0 for stop in stops}
        queries += [replace(query, step=step) for step in sorted(steps - {entry.panel.step})]
    for other in queries:
        yield replace(entry, panel=dashboard.panel(chart.name, other))


def _other_choices(panel: Panel) -> Iterator[dict[str, str]]:
    for choice in panel.choices:
        options = choice.options[:_MOST_SURFACES] if choice.key == "surface" else choice.options
        yield from ({choice.key: option} for option in options if option != choice.chosen)
