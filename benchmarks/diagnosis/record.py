"""Trains each run once, and keeps its events, its plain log and the truth about it."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from benchmarks.diagnosis.faults import FAULTS
from benchmarks.diagnosis.faults.fault import Fault, Site
from benchmarks.diagnosis.faults.operations import CrashError
from benchmarks.diagnosis.healthy import Preparation, healthy_runs
from benchmarks.diagnosis.splits import Split
from benchmarks.diagnosis.sweeps import sweeps
from benchmarks.diagnosis.workload import Workload

Truth = dict[str, Any]
Job = tuple[str, Callable[[Path], Truth]]

_RUNS_OF_A_FAULT = 2


def record(folder: Path, split: Split, data: Path) -> None:
    """A run that is there already is kept, so this can be stopped and started again."""
    for name, train in _jobs(split, data):
        own = folder / name
        if (own / "truth.json").exists():
            continue
        shutil.rmtree(own, ignore_errors=True)
        print(name, flush=True)
        truth = train(own)
        (own / "truth.json").write_text(json.dumps(truth))
        for weights in ("model", "output", "adapter"):
            shutil.rmtree(own / weights, ignore_errors=True)


def _jobs(split: Split, data: Path) -> Iterator[Job]:
    for name, options, prepare in healthy_runs(split, data):
        yield f"healthy/{name}", partial(_healthy, options, prepare)
    families, places = cycle(split.families), cycle(split.places)
    for fault in FAULTS.values():
        for number in range(_RUNS_OF_A_FAULT):
            family = split.mixture if fault.needs_experts else next(families)
            job = partial(_faulty, fault, family, split.first_seed, next(places))
            yield f"faults/{fault.name}-{family}-{number}", job
    for name, options in sweeps(split, data):
        yield f"sweeps/{name}", partial(_swept, options)


def _healthy(options: dict[str, Any], prepare: Preparation, folder: Path) -> Truth:
    run = Workload(folder, **options)
    _train(run, prepare(run))
    return {}


def _faulty(fault: Fault, family: str, seed: int, place: tuple[int, int], folder: Path) -> Truth:
    site = Site(fault.workload(folder, family, seed), *place)
    _train(site.run, fault.inject(site))
    return {
        "rule": fault.rule,
        "onset": fault.onset,
        "block": site.name if fault.place else None,
        "head": site.head if fault.place == "head" else None,
    }


def _swept(options: dict[str, Any], folder: Path) -> Truth:
    trainer = _train(Workload(folder, **options), None)
    return {"rate": options["rate"], "final_loss": trainer.evaluate()["eval_loss"]}


def _train(run: Workload, checkpoint: Path | None) -> Any:
    if run.kind == "loop":
        return run.train()
    trainer = run.trainer()
    with suppress(CrashError):
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    trainer.state.save_to_json(str(run.folder / "trainer_state.json"))
    return trainer
