"""What the lens writes, holds and waits for. None of this depends on a model's width.

python -m benchmarks.footprint
"""

import gc
import resource
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

import trl_lens
from benchmarks.device import DEVICE
from trl_lens.sinks import events

LONG_RUN = (2_000, 10_000, 30_000, 100_000)


class Waits(TorchFunctionMode):
    """Counts the calls that would wait for an accelerator, whatever the device is."""

    _WAITING = ("item", "tolist", "cpu", "nonzero", "__bool__", "__float__", "__int__")
    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        named = {str(a) for a in (*args, *kwargs.values()) if isinstance(a, str)}
        copies = name == "to" and "cpu" in named and not kwargs.get("non_blocking")
        self.count += copies or name in self._WAITING
        return func(*args, **kwargs)


class CudaWaits:
    """Counts the waits that really happen."""

    count = 0

    def __enter__(self) -> None:
        self._catcher = warnings.catch_warnings(record=True, action="always")
        self._caught = self._catcher.__enter__()
        torch.cuda.set_sync_debug_mode("warn")

    def __exit__(self, *error: Any) -> None:
        torch.cuda.set_sync_debug_mode("default")
        self._catcher.__exit__(*error)
        self.count += sum("called a synchronizing" in str(each.message) for each in self._caught)


def training(
    folder: Path, blocks: int, heads: int, steps: int, around: Waits | CudaWaits | None = None
) -> Iterator[int]:
    """Train a very narrow Llama, and yield after each step. `around` watches the lens's calls."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=2 * heads,
        intermediate_size=8,
        num_hidden_layers=blocks,
        num_attention_heads=heads,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def loss_of(batch: dict[str, Tensor]) -> Tensor:
        loss: Tensor = model(**batch).loss
        return loss

    with trl_lens.Lens(model, optimizer, save_path=folder) as lens:
        for step in range(1, steps + 1):
            ids = torch.randint(32, (2, 8)).to(DEVICE)
            batch = {"input_ids": ids, "labels": ids}
            (loss := loss_of(batch)).backward()
            with around or nullcontext():
                lens.after_backward(loss, replay=partial(loss_of, batch))
            optimizer.step()
            optimizer.zero_grad()
            with around or nullcontext():
                lens.after_step()
            yield step


def event_bytes(folder: Path) -> tuple[float, float]:
    """A step's, and what the names add early on. Each step is a chunk, as when steps are slow."""
    sizes = []
    with mock.patch.object(events, "_SECONDS_BETWEEN_WRITES", 0.01):
        for step in training(folder, 32, 32, 501):
            time.sleep(0.02)
            if step in (200, 500):
                sizes.append(sum(file.stat().st_size for file in folder.rglob("events*")))
            if step == 500:
                break
    each = (sizes[1] - sizes[0]) / 300
    return each, sizes[0] - 200 * each


def waits_by_step(folder: Path, steps: int) -> dict[int, int]:
    """For the steps that are not sampled."""
    waits, counts = CudaWaits() if DEVICE.type == "cuda" else Waits(), {}
    for step in training(folder, 2, 2, steps + 1, waits):
        counts[step], waits.count = waits.count, 0
        if step == steps:
            break
    return {step: count for step, count in counts.items() if step % 10 and step > 1}


def resident_mib(folder: Path) -> Iterator[tuple[int, float, float]]:
    """After some steps: the memory now, and its peak so far, as Linux counts it."""
    for step in training(folder, 2, 2, LONG_RUN[-1]):
        if step in LONG_RUN:
            gc.collect()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            yield step, psutil.Process().memory_info().rss / 2**20, peak / 2**10


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for step, mib, peak in resident_mib(Path(scratch, "long")):
            print(f"Memory after step {step:,}: {mib:,.0f} MiB, at most {peak:,.0f}", flush=True)
        each, once = event_bytes(Path(scratch, "events"))
        print(f"Events for 32 blocks of 32 heads: {each:,.0f} bytes a step, and {once:,.0f} once")
        waits = Counter(waits_by_step(Path(scratch, "waits"), 1000).values())
        print(f"Unsampled steps, by their number of waits: {dict(waits)}", flush=True)


if __name__ == "__main__":
    main()
