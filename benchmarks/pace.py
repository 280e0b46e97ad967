"""What does the lens cost when it sets its own pace?

    python -m benchmarks.pace DATA.jsonl

The loop times its own forward, backward and optimiser calls, and its calls of the lens. What the
hooks add to the passes is the excess of sampled steps over the others, and counts as the lens's.
Times are CPU seconds on one thread. The probes outside the budget are counted in passes.
"""

import argparse
import tempfile
from collections import Counter
from functools import partial
from itertools import islice, product
from pathlib import Path
from time import process_time

import numpy as np
import torch
from torch import Tensor

import trl_lens
from benchmarks.pretrained import METHODS, MODELS, Batch, batches, load, loss_of
from trl_lens.schema.frames import Floats

EARLY_RATE_PROBES = (20, 40, 80, 160)


def measure(name: str, method: str, arguments: argparse.Namespace) -> str:
    model, optimizer = load(name, method)
    stream = batches(name, arguments.data, arguments.rows, arguments.length)
    replays: Counter[tuple[int, bool]] = Counter()
    times: list[Floats] = []

    def replay(batch: Batch) -> Tensor:
        replays[len(times) + 1, torch.is_grad_enabled()] += 1
        return loss_of(model, batch)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(arguments.logdir or scratch, f"{name}-{method}")
        # A short probe batch keeps the benchmark short, and changes no count of passes.
        probe_batch = next(batches(name, arguments.data, 1, 32))
        with trl_lens.Lens(
            model,
            optimizer,
            save_path=folder,
            time_budget=arguments.budget,
            probe_batch=probe_batch,
        ) as lens:
            for batch in islice(stream, arguments.steps):
                marks = [process_time()]
                (loss := loss_of(model, batch)).backward()
                marks.append(process_time())
                lens.after_backward(loss, replay=partial(replay, batch))
                marks.append(process_time())
                optimizer.step()
                optimizer.zero_grad()
                marks.append(process_time())
                lens.after_step()
                times.append(np.diff([*marks, process_time()]))
        drawn = trl_lens.read(folder)["."].table("fidelity")["step"]
    passes, before, updates, after = np.array(times).T
    steps = np.arange(1, len(times) + 1)
    sampled, probing = steps % 10 == 0, np.isin(steps, EARLY_RATE_PROBES)
    hooks = max(passes[sampled].mean() - passes[~sampled][1:].mean(), 0) * sampled.sum()
    rate_probes = (before[probing] - np.median(before[sampled & ~probing])).sum()
    own = before.sum() + after.sum() + hooks - rate_probes
    training = passes.sum() + updates.sum() - hooks
    closing = len(times) + 1
    return (
        f"| {name} | {method} | {len(steps)} | {arguments.budget:.0%} | {own / training:.1%} "
        f"| {(drawn < len(steps)).sum()} | {replays[EARLY_RATE_PROBES[0], False]} "
        f"| {replays[closing, False]} and {replays[closing, True]} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON lines with a prompt and a completion")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--steps", type=int, default=31)
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--logdir", type=Path, help="Keep the runs here")
    parser.add_argument("--budget", type=float, default=0.05)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(
        "| Model | Method | Steps | Budget | Spent | Surfaces on the way | Passes of a rate probe "
        "| Closing passes, forward and with a gradient |\n" + "|---" * 8 + "|"
    )
    for name, method in product(arguments.models, arguments.methods):
        print(measure(name, method, arguments), flush=True)


if __name__ == "__main__":
    main()
