"""The loss, the rate and every gradient's norm, on every step."""

import time
from collections import defaultdict
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np

from trl_lens.numerics.tensors import norms, to_host
from trl_lens.probes.probe import Probe, Step
from trl_lens.schema.frames import MISSING, Floats, is_missing
from trl_lens.schema.tables import GRADIENTS, STEPS
from trl_lens.steering.orders import RATE_SCALE


class _Share(NamedTuple):
    norms: Floats
    loss: float | None
    tokens: dict[str, float]


class Gradients(Probe):
    """This is the only wait for the device on a step that is not sampled."""

    name = GRADIENTS.name

    def measure(self, step: Step) -> None:
        backward, weights = step.backward, self.weights
        gradients = weights.gradients()
        on_device = norms(list(gradients.values()))
        started = time.perf_counter()
        found, loss, *counts = to_host(on_device, backward.loss, *backward.tokens.values())
        step.waited_seconds = time.perf_counter() - started
        share = _Share(
            weights.spread(gradients, found / np.float32(backward.gradient_scale)),
            float(loss.mean()) if loss.size else None,
            dict(zip(backward.tokens, map(float, counts), strict=True)),
        )
        step.rates = [
            MISSING if group.get("lr") is None else float(group["lr"]) * group.get(RATE_SCALE, 1)
            for group in self.subject.optimizer.param_groups
        ]
        self.pool(share, partial(self._combine, step))

    def _combine(self, step: Step, shares: list[_Share]) -> None:
        weights = self.weights
        pieces = np.array([share.norms for share in shares])
        missing = is_missing(pieces)
        absent = missing.all(axis=0)
        squares = np.square(np.where(missing, 0, pieces), dtype=np.float64).sum(axis=0)
        step.grad_norms = np.where(absent, MISSING, np.sqrt(squares)).astype(np.float32)
        losses = [share.loss for share in shares if share.loss is not None]
        step.loss = float(np.mean(losses)) if losses else MISSING
        counts = defaultdict(list)
        for share in shares:
            for name, count in share.tokens.items():
                counts[name].append(count)
        # Ranks that work on one batch all count it.
        step.tokens = {name: fmean(each) * weights.census.batches for name, each in counts.items()}
        total = MISSING if absent.all() else np.sqrt(squares.sum())
        step.emit(STEPS.at(step.number, loss=step.loss, lr=step.rates[0], grad_norm=total))
        if not weights.names:
            return
        step.emit(
            GRADIENTS.at(
                step.number,
                parameter=weights.names,
                block=weights.blocks,
                grad_norm=step.grad_norms,
            )
        )
        if absent.any():
            step.gap(
                "gradients.grad_norm",
                f"No gradient reached {absent.sum()} of the {len(weights.names)} trainable "
                f"parameters. The first is {weights.names[absent.argmax()]}.",
            )
