"""The training data: a batch token by token, a step's rows, and all rows at a glance."""

import math
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from trl_lens.diagnosis.suspects import Suspect, spikes_in, suspects_among
from trl_lens.diagnosis.uses import Examples, Uses
from trl_lens.schema import tables
from trl_lens.schema.table import Table
from trl_lens.views import figures
from trl_lens.views.drawings.cells import number_cell, step_cell, text_cell
from trl_lens.views.run_view import RunView
from trl_lens.views.scene import Scene
from trl_lens.views.wire import Figure, Follows, Meta, Sheet, Span

_MOST_LISTED, _MOST_SUSPECTS, _MOST_POINTS, _BARS = 64, 20, 4000, 40
_MOST_RANKED = 1000


def uses_of(run: RunView) -> Uses:
    return Uses(run.recent(tables.ROWS))


def recent_uses(scene: Scene) -> Uses:
    say_if_cut(scene, tables.ROWS)
    return scene.run.once(uses_of)


def say_if_cut(scene: Scene, table: Table) -> None:
    if first := scene.run.series.first_step_in_full(table):
        scene.notes.append(f"This covers only the steps from {first:,} on.")


def _suspects(run: RunView) -> list[Suspect]:
    return suspects_among(run.once(uses_of), spikes_in(run.recording), _MOST_RANKED)


@dataclass(frozen=True)
class BatchTokens:
    table = tables.BATCH
    follows = Follows.CURSOR
    filters = ()

    def draw(self, scene: Scene) -> Sheet | None:
        step, lines = scene.moment(self.table), []
        spans = [span for span in scene.run.records(self.table) if span["step"] == step]
        for _, members in groupby(spans, key=lambda span: span["example"]):
            first, *_ = own = list(members)
            tokens = [
                Span(_text_of(span), span["role"], bool(span["special"]), int(span["tokens"]))
                for span in own
            ]
            tokens += [Span("cut off here", "truncated")] * bool(first["truncated"])
            row = "" if first["row"] is None else int(first["row"])
            lines.append([text_cell(int(first["line"])), text_cell(row), tokens])
        if len({line[0][0].text for line in lines}) < len(lines):
            scene.notes.append("Documents that are packed together share a line of the batch.")
        if lines and not any(span["text"] and not span["special"] for span in spans):
            scene.notes.append(
                "The text itself is recorded only with keep_text=True and a Trainer."
            )
        return Sheet(["Line", "Row", "Tokens"], lines) if lines else None


def _text_of(span: dict[str, float | str]) -> str:
    count = int(span["tokens"])
    if not span["text"]:
        return f"{count:,} token" + "s" * (count != 1)
    return f"{span['text']} \N{MULTIPLICATION SIGN}{count}" if count > 1 else str(span["text"])


@dataclass(frozen=True)
class StepRows:
    table = tables.ROWS
    follows = Follows.CURSOR
    filters = ()

    def draw(self, scene: Scene) -> Sheet | None:
        step, known = scene.moment(self.table), scene.run.once(uses_of).identities
        uses = Uses(scene.run.recording.stream(self.table, step, step or 0))
        reasons = {known[s.use]: s.reason for s in scene.run.once(_suspects)}
        listed = np.argsort(-uses["loss"], kind="stable")[:_MOST_LISTED]
        more = f", the {len(listed)} with the highest loss" if len(listed) < len(uses) else ""
        scene.notes.append(f"Step {step or 0:,} had {len(uses):,} rows{more}.")
        lines = [
            [
                text_cell(uses.name_of(use)),
                *(number_cell(uses[name][use]) for name in ("loss", "tokens")),
                text_cell(reasons.get(uses.identities[use], "")),
            ]
            for use in listed
        ]
        return Sheet(["Row", "Loss", "Tokens", "What stands out"], lines) if lines else None


@dataclass(frozen=True)
class SuspectRows:
    table = tables.ROWS
    follows = Follows.NOTHING
    filters = ()

    def draw(self, scene: Scene) -> Sheet | None:
        uses, suspects = recent_uses(scene), scene.run.once(_suspects)
        if not len(uses):
            return None
        if not suspects:
            scene.notes.append("No row stands out.")
        elif len(suspects) > _MOST_SUSPECTS:
            scene.notes.append(f"These are the first {_MOST_SUSPECTS}. trl-lens rows lists more.")
        lines = [
            [
                *(text_cell(uses.name_of(s.use)), number_cell(s.loss)),
                *(step_cell(s.steps[0]), text_cell(s.reason)),
            ]
            for s in suspects[:_MOST_SUSPECTS]
        ]
        return Sheet(["Row", "Loss", "First step", "Reason"], lines)


@dataclass(frozen=True)
class Lengths:
    table = tables.ROWS
    follows = Follows.NOTHING
    filters = ()

    def draw(self, scene: Scene) -> Figure | None:
        uses = recent_uses(scene)
        if not len(uses):
            return None
        lengths = np.fmax(uses["length"], uses["rejected_length"])
        width = math.ceil((lengths.max() + 1) / _BARS)
        is_cut, data = uses["truncated"] == 1, []
        for colour, (name, chosen) in enumerate({"whole": ~is_cut, "truncated": is_cut}.items()):
            bins, counts = np.unique(lengths[chosen] // width, return_counts=True)
            if counts.size:
                bars = {"x": (bins * width).tolist(), "y": counts.tolist(), "width": width}
                hover = f"from %{{x}} tokens<br>%{{y}} rows<extra>{name}</extra>"
                fields = {"length_from": "x", "rows": "y"}
                meta = Meta(role="fixed", fields=fields, values={"series": name, "width": width})
                data.append(
                    {"type": "bar", "name": name, "offset": 0, "hovertemplate": hover, **bars}
                    | {"marker": {"color": figures.colour(colour)}, "meta": meta}
                )
        axes = figures.axis("length (tokens)"), figures.axis("rows")
        return Figure(data, figures.layout(*axes, legend=len(data) > 1) | {"barmode": "stack"})


@dataclass(frozen=True)
class DataMap:
    """After Swayamdipta et al. (2020), with the loss in place of the gold label's probability."""

    table = tables.ROWS
    follows = Follows.NOTHING
    filters = ()

    def draw(self, scene: Scene) -> Figure | None:
        uses = recent_uses(scene)
        examples = Examples(uses)
        means = examples.mean(uses["loss"])
        spreads = np.sqrt(np.maximum(examples.mean(uses["loss"] ** 2) - means**2, 0))
        repeated = np.flatnonzero((examples.counts > 1) & np.isfinite(means))
        is_suspect = np.isin(
            examples.first, [s.use for s in scene.run.once(_suspects)[:_MOST_SUSPECTS]]
        )
        others = repeated[~is_suspect[repeated]]
        shown = others[figures.spaced(len(others), _MOST_POINTS)]
        if len(shown) < len(others):
            scene.notes.append(f"{len(shown):,} of the {len(others):,} other rows are drawn.")
        groups = {"rows": shown, "suspicious": repeated[is_suspect[repeated]]}
        fields = {"row": "text", "mean_loss": "y", "loss_std": "x"}
        data = [
            {
                "type": "scatter",
                "mode": "markers",
                "name": name,
                "x": figures.numbers(spreads[chosen]),
                "y": figures.numbers(means[chosen]),
                "text": [uses.name_of(use) for use in examples.first[chosen]],
                "marker": {"color": figures.colour(index), "size": 4 + 3 * index, "opacity": 0.75},
                "hovertemplate": "row %{text}<br>%{y:.3~g} ± %{x:.2~g}<extra></extra>",
                "meta": Meta(role="fixed", fields=fields, values={"series": name}),
            }
            for index, (name, chosen) in enumerate(groups.items())
            if chosen.size
        ]
        axes = figures.axis("standard deviation of the loss"), figures.axis("mean loss")
        return Figure(data, figures.layout(*axes, legend=True)) if data else None


def if_rows(run: RunView) -> list[str]:
    return [""] if run.has(tables.ROWS) else []


def if_repeated(run: RunView) -> list[str]:
    uses = run.once(uses_of)
    known = uses.identities[np.isfinite(uses["loss"])]
    return [""] if len(np.unique(known)) < len(known) else []
