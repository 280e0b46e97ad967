"""The same training at rates half a decade apart."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

from benchmarks.diagnosis.splits import Split

_STEPS = 120
_HALF_DECADES = 9

# Each with the power of ten of its lowest rate, and whether it trains on the given data.
_SWEEPS: dict[str, tuple[float, bool, dict[str, Any]]] = {
    "scratch": (-4.5, True, {}),
    "sums": (-4.5, False, {"arguments": {"lr_scheduler_type": "constant"}}),
    "cosine": (-4.5, True, {"arguments": {"lr_scheduler_type": "cosine", "warmup_steps": 12}}),
    "tuned": (-4.5, True, {"kind": "sft", "primed": True}),
    "lora": (-4, True, {"kind": "sft", "primed": True, "lora": True}),
    "sgd": (-2.5, False, {"arguments": {"optim": "sgd"}}),
    "warm": (-4.5, False, {"kind": "sft", "arguments": {"warmup_steps": 10}}),
}


def sweeps(split: Split, data: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each run's name, `<sweep>/<rate>`, and its workload's settings."""
    named = zip(_SWEEPS.items(), cycle(split.families), strict=False)
    for seed, ((name, (lowest, real, options)), family) in enumerate(named, split.first_seed):
        common = {"family": family, "seed": seed, "steps": _STEPS, "data": data if real else None}
        for index in range(_HALF_DECADES):
            rate = 10 ** (lowest + index / 2)
            yield f"{name}-{family}/{rate:.1e}", {**common, **options, "rate": rate}
