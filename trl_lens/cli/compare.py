"""`trl-lens compare`: where two runs part."""

from collections.abc import Iterator
from typing import Annotated

import typer
from pydantic import TypeAdapter

from trl_lens.cli.arguments import Json
from trl_lens.cli.logs import any_runs
from trl_lens.diagnosis.comparison import Comparison, compare_runs
from trl_lens.diagnosis.prose import printable
from trl_lens.runs.recording import Recording

_MOST_LAYERS = 10

OneRun = Annotated[str, typer.Argument(help="One run's folder, or a trainer_state.json.")]


def compare(a: OneRun, b: OneRun, as_json: Json = False) -> None:
    """Say where two runs part, in which layers, and which settings differ."""
    comparison = compare_runs(_only_run(a), _only_run(b))
    if as_json:
        print(TypeAdapter(Comparison).dump_json(comparison, indent=2).decode())
    else:
        print("\n".join(map(printable, _lines(comparison))))


def _only_run(path: str) -> Recording:
    runs = any_runs(path)
    if "." in runs or len(runs) == 1:
        return runs.get(".") or next(iter(runs.values()))
    raise ValueError(
        f"{path} holds {len(runs)} runs, so give the folder of one: {', '.join(runs)}."
    )


def _lines(found: Comparison) -> Iterator[str]:
    metric, (a, b) = found.metric, found.last_values
    if found.first_difference is None:
        yield f"The {metric} is identical at all {found.shared_steps} shared steps."
    else:
        parting = (
            "stay within noise" if found.parted_at is None else f"part at step {found.parted_at}"
        )
        yield f"The {metric} first differs at step {found.first_difference}; the runs {parting}."
        yield f"Over the last shared steps it is {a:.4g} in A and {b:.4g} in B."
    yield ""
    if found.layers is None:
        yield "Layers were not compared: the runs have no recorded gradients in common."
    else:
        yield "Layers whose gradients part, the earliest first:" + " none" * (not found.layers)
        for layer in found.layers[:_MOST_LAYERS]:
            yield f"  {layer.block}: from step {layer.step}, B's is {layer.ratio:.3g} times A's"
        if len(found.layers) > _MOST_LAYERS:
            yield f"  and {len(found.layers) - _MOST_LAYERS} more"
    yield ""
    yield "Recorded settings that differ:" + " none" * (not found.settings)
    for name, values in found.settings.items():
        own, other = (value or "unset" for value in values)
        yield f"  {name}: {own} in A, {other} in B"
