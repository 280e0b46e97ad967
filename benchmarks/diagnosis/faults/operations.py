"""Restarts, leaks, slowdowns and crashes."""

import dataclasses
import mmap
import time
from pathlib import Path

import torch

from benchmarks.diagnosis.corpus import VOCABULARY
from benchmarks.diagnosis.faults.fault import LATER, Site, fault
from benchmarks.diagnosis.workload import Workload

_SAVED_AT = 6


def first_launch(run: Workload) -> Path:
    """Train a copy of `run` as far as a checkpoint."""
    arguments = run.arguments | {"save_strategy": "steps", "save_steps": _SAVED_AT}
    trainer = dataclasses.replace(run, arguments=arguments, each_step=[]).trainer()
    save = trainer._save_checkpoint

    def save_and_stop(*given: object) -> None:
        save(*given)
        trainer.control.should_training_stop = True

    trainer._save_checkpoint = save_and_stop
    trainer.train()
    return run.folder / "output" / f"checkpoint-{_SAVED_AT}"


@fault("resume-jump", onset=_SAVED_AT + 1, kind="sft", steps=12)
def optimizer_file_missing(site: Site) -> Path:
    checkpoint = first_launch(site.run)
    (checkpoint / "optimizer.pt").unlink()
    return checkpoint


@fault("resume-jump", onset=_SAVED_AT + 1, steps=12)
def scheduler_file_missing(site: Site) -> Path:
    checkpoint = first_launch(site.run)
    (checkpoint / "scheduler.pt").unlink()
    return checkpoint


@fault("resume-jump", onset=_SAVED_AT + 1, kind="sft", steps=12, lora=True)
def fresh_adapter_over_the_loaded_one(site: Site) -> Path:
    checkpoint = first_launch(site.run)
    model = site.run.model
    load = model.load_adapter
    # The saved adapter goes in under another name, and the new one stays active.
    model.load_adapter = lambda path, _, **__: load(path, "saved")
    return checkpoint


@fault("resume-jump", onset=_SAVED_AT + 1, steps=12, primed=True, rate=1e-3)
def tokens_numbered_anew(site: Site) -> Path:
    checkpoint = first_launch(site.run)
    for row in site.run.rows:
        ids = [VOCABULARY - 1 - token % 40 for token in row["labels"][:-1]] + row["labels"][-1:]
        row["input_ids"] = row["labels"] = ids
    return checkpoint


@fault("memory-growth", kind="loop", steps=62)
def tensors_kept(site: Site) -> None:
    kept: list[torch.Tensor] = []

    def keep() -> None:
        # In new pages: the allocator would hide the leak in what earlier runs have freed.
        kept.append(torch.frombuffer(mmap.mmap(-1, 2**23), dtype=torch.uint8).fill_(1))

    site.run.each_step.append(keep)


@fault("throughput-drop", onset=LATER)
def storage_slows_down(site: Site) -> None:
    site.run.each_step.append(lambda: time.sleep(0.3 * (site.run.step >= LATER)))


class CrashError(RuntimeError):
    pass


@fault("stalled", onset=4, steps=8)
def process_crashes(site: Site) -> None:
    def crash() -> None:
        if site.run.step > 4:
            raise CrashError("the device is gone")

    site.run.each_step.append(crash)
