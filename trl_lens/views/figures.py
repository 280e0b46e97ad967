"""The look that all figures share. They keep to what plotly.js 2.6 knows, for W&B's sake."""

import html
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trl_lens.schema.frames import Floats
from trl_lens.schema.tables import EVENTS
from trl_lens.views.measures import Measure
from trl_lens.views.scene import Scene
from trl_lens.views.wire import Meta

Json = dict[str, Any]

# Petroff's ten colours (arXiv 2107.02270), which stay apart for colour-blind readers.
PALETTE = [
    *("#3f90da", "#ffa90e", "#bd1f01", "#94a4a2", "#832db6"),
    *("#a96b59", "#e76300", "#b9ac70", "#717581", "#92dadd"),
]
ALARM = "#f5305c"
NEUTRAL = "#8a919e"
DIVERGING = [[0, "#b35806"], [0.25, "#f1a340"], [0.5, "#e4e4e4"], [0.75, "#67a9cf"], [1, "#2166ac"]]
NOT_FINITE = "NaN or inf"

LOG_OF_ZERO = -46.0
"""Below the logarithm of every float32."""

_PIXELS_A_LETTER = 6
_MOST_LETTERS = 30
_MOST_MARKS = 12
_UNMARKED_EVENTS = ("checkpoint", "finished")


def text(words: str) -> str:
    """Somebody's words, safe from being read as plotly's markup."""
    return html.escape(words, quote=False)


def numbers(values: ArrayLike, digits: int = 6) -> list[Any]:
    """Nested lists of `values` to so many significant digits, with NaN for what is not finite."""
    array = np.asarray(values, dtype=np.float64)
    with np.errstate(all="ignore"):
        shift = np.where(array == 0, 0, digits - 1 - np.floor(np.log10(np.abs(array))))
        # Only dividing by a power of ten, or multiplying by one, gives a short decimal.
        scale = 10.0 ** np.abs(shift)
        small, large = np.round(array * scale) / scale, np.round(array / scale) * scale
    rounded: list[Any] = np.where(shift >= 0, small, large).tolist()
    return rounded


def axis(title: str, *, log: bool = False, **more: Any) -> Json:
    kind = "log" if log else "linear"
    title_style = {"text": title, "standoff": 8}
    return {"title": title_style, "type": kind, "exponentformat": "e", "zeroline": False, **more}


def layout(x: Json, y: Json, *, legend: bool = False, left: int = 68, right: int = 16) -> Json:
    """The margins are fixed, so that the frontend knows where a step lies."""
    top = 30 if legend else 14
    return {
        "xaxis": x,
        "yaxis": y,
        "margin": {"l": left, "r": right, "t": top, "b": 42, "autoexpand": False},
        "showlegend": legend,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "hovermode": "closest",
    }


def map_layout(x: Json, rows: Sequence[str]) -> Json:
    """A layout with a named row for each of `rows`, the first at the bottom, and a colour bar."""
    ticks = spaced(len(rows), 16)
    labels = [shortened(rows[tick], _MOST_LETTERS) for tick in ticks]
    y = {
        "type": "category",
        "tickvals": ticks,
        "ticktext": [text(label) for label in labels],
        "showgrid": False,
        "fixedrange": True,
    }
    left = 16 + _PIXELS_A_LETTER * max(map(len, labels))
    return layout({**x, "showgrid": False}, y, left=max(left, 68), right=84)


def step_axis(scene: Scene) -> Json:
    return axis("step", range=list(scene.span), exponentformat="SI", hoverformat=",.0f")


def with_events(figure_layout: Json, scene: Scene) -> Json:
    """Mark where the run was resumed, was steered or failed."""
    first, last = scene.span
    events = scene.run.records(EVENTS)
    marked = [
        event
        for event in events
        if event["kind"] not in _UNMARKED_EVENTS and max(first, 1) <= event["step"] <= last
    ][-_MOST_MARKS:]
    line = {"color": NEUTRAL, "width": 1, "dash": "dot"}
    shapes = [
        {"type": "line", "x0": e["step"], "x1": e["step"], "yref": "paper", "y0": 0, "y1": 1}
        | {"line": line}
        for e in marked
    ]
    labels = [
        {"x": e["step"], "yref": "paper", "y": 1, "yanchor": "top", "xanchor": "right"}
        | {"text": text(_event_label(e)), "textangle": -90, "showarrow": False}
        | {"font": {"size": 10, "color": "#fff"}, "bgcolor": "rgba(70, 76, 88, 0.8)"}
        for e in marked
    ]
    return {**figure_layout, "shapes": shapes, "annotations": labels}


def heatmaps(
    measure: Measure,
    x: Sequence[Any],
    rows: Sequence[str],
    values: Floats,
    broken: NDArray[np.bool_],
    scale_of: Floats | None = None,
) -> list[Json]:
    """A map of `values`, shaped (rows, x), and over it one of the cells that are not finite.

    The colours span `scale_of`, which is `values` unless several maps share a scale.
    """
    y = [text(row) for row in rows]
    shared: Json = {"type": "heatmap", "x": list(x), "y": y, "hoverongaps": False}
    if measure.log:
        with np.errstate(all="ignore"):
            z = np.maximum(np.log10(np.maximum(values, 0), dtype=float), LOG_OF_ZERO)
        cells, shown = z.round(4).tolist(), "10^%{z:.2f}"
    else:
        cells, shown = numbers(values, 4), "%{z:.4~g}"
    meta = Meta(role="map", log=measure.log, diverging=measure.signed)
    hover = f"%{{y}}, %{{x}}<br>{shown}<extra></extra>"
    colours = colour_scale(measure, values if scale_of is None else scale_of)
    traces = [{**shared, "z": cells, "name": measure.label, "meta": meta, "hovertemplate": hover}]
    traces[0] |= colours
    if broken.any():
        alarm = {"colorscale": [[0, ALARM], [1, ALARM]], "showscale": False, "name": NOT_FINITE}
        hover = f"%{{y}}, %{{x}}<br>{NOT_FINITE}<extra></extra>"
        flags = {"z": np.where(broken, 1, np.nan).tolist(), "meta": Meta(role="broken")}
        traces.append({**shared, **alarm, **flags, "hovertemplate": hover})
    return traces


def colour_bar(title: str) -> Json:
    return {
        "title": {"text": title, "side": "right"},
        "thickness": 10,
        "outlinewidth": 0,
        "xpad": 6,
        "ypad": 0,
        "exponentformat": "e",
    }


def colour_scale(measure: Measure, values: Floats) -> Json:
    bar = colour_bar(measure.label)
    known = values[values > 0] if measure.log else values[np.isfinite(values)]
    low, high = (float(known.min()), float(known.max())) if known.size else (0.1, 1.0)
    if measure.signed:
        reach = max(1.0, -low, high)
        return {"zmin": -reach, "zmax": reach, "colorscale": DIVERGING, "colorbar": bar}
    if measure.log:
        # A few tiny values, such as a key bias's gradient, would use up most of the colours.
        low = float(np.quantile(known, 0.01)) if known.size else low
        low, high = math.log10(low), math.log10(high)
    if measure.log or low == high:
        low = min(low, high - 0.1)
    if measure.log:
        ticks = _log_ticks(low, high)
        bar |= {"tickvals": np.log10(ticks).tolist(), "ticktext": [brief(t) for t in ticks]}
    return {"zmin": low, "zmax": high, "colorscale": "Viridis", "colorbar": bar}


def brief(number: float, digits: int = 3) -> str:
    """A number as a person would write it."""
    if 1e3 <= abs(number) < 1e6:
        return f"{number:,.0f}"
    if 0 < abs(number) < 1e-3 or 1e6 <= abs(number) < math.inf:
        mantissa, exponent = f"{number:.{digits - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{number:.{digits}g}"


def spaced(count: int, most: int) -> list[int]:
    """At most `most` evenly spaced positions among `count`."""
    return list(range(0, count, max(1, math.ceil(count / most))))


def shortened(name: str, letters: int) -> str:
    return name if len(name) <= letters else "…" + name[1 - letters :]


def _log_ticks(low: float, high: float) -> list[float]:
    for multiples in ((1,), (1, 3), (1, 2, 5), range(1, 10), np.arange(1, 10, 0.25)):
        decades = range(math.floor(low), math.ceil(high) + 1)
        candidates = (float(m) * 10.0**decade for decade in decades for m in multiples)
        ticks = [tick for tick in candidates if low <= math.log10(tick) <= high]
        if len(ticks) >= 3:
            break
    return [ticks[index] for index in spaced(len(ticks), 7)]


def _event_label(event: Json) -> str:
    labels = {"started": "resumed", "failed": "failed"}
    return str(labels.get(event["kind"]) or event["detail"] or event["kind"])[:40]
