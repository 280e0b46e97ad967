"""What does the lens cost when it sets its own pace?

    python -m benchmarks.pace DATA.jsonl

The loop times its own forward, backward and optimiser calls, and its calls of the lens. What the
hooks add to the passes is the excess of sampled steps over the others, and counts as the lens's.
Times are CPU seconds on one thread.
"""

import argparse
import tempfile
from functools import partial
from itertools import islice, product
from pathlib import Path
from time import process_time

import numpy as np
import torch

import trl_lens
from benchmarks.pretrained import METHODS, MODELS, batches, load, loss_of

EARLY_RATE_PROBES = (20, 40, 80, 160)


def measure(name: str, method: str, arguments: argparse.Namespace) -> str:
    model, optimizer = load(name, method)
    stream = batches(name, arguments.data, arguments.rows, arguments.length)
    times = []
    with tempfile.TemporaryDirectory() as folder:
        with trl_lens.Lens(model, optimizer, save_path=folder) as lens:
            for batch in islice(stream, arguments.steps):
                marks = [process_time()]
                (loss := loss_of(model, batch)).backward()
                marks.append(process_time())
                lens.after_backward(loss, replay=partial(loss_of, model, batch))
                marks.append(process_time())
                optimizer.step()
                optimizer.zero_grad()
                marks.append(process_time())
                lens.after_step()
                times.append(np.diff([*marks, process_time()]))
            ended = process_time()
        closing = process_time() - ended
        drawn = trl_lens.read(folder)["."].table("fidelity")["step"]
    passes, before, updates, after = np.array(times).T
    steps = np.arange(1, len(times) + 1)
    sampled, probing = steps % 10 == 0, np.isin(steps, EARLY_RATE_PROBES)
    hooks = (passes[sampled].mean() - passes[~sampled][1:].mean()) * sampled.sum()
    rate = (before[probing] - np.median(before[sampled & ~probing])).sum()
    training = passes.sum() + updates.sum() - hooks
    own = before.sum() + after.sum() + hooks - rate
    step = training / len(steps)
    return (
        f"| {name} | {method} | {len(steps)} | {own / training:.1%} "
        f"| {(drawn < len(steps)).sum()} | {rate / probing.sum() / step:.0f} steps "
        f"| {closing / step:.0f} steps |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON lines with a prompt and a completion")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--length", type=int, default=64)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(
        "| Model | Method | Steps | Lens over training | Surfaces on the way "
        "| An early rate probe | The closing probes |\n" + "|---" * 7 + "|"
    )
    for name, method in product(arguments.models, arguments.methods):
        print(measure(name, method, arguments), flush=True)


if __name__ == "__main__":
    main()
