"""The loss, the rate and every gradient's norm, on every step."""

import time

import numpy as np

from trl_lens.numerics.tensors import norms, to_host
from trl_lens.probes.probe import Probe, Step
from trl_lens.schema.frames import MISSING
from trl_lens.schema.tables import GRADIENTS, STEPS
from trl_lens.steering.orders import RATE_SCALE


class Gradients(Probe):
    """This is the only wait for the device on a step that is not sampled."""

    name = GRADIENTS.name

    def after_backward(self, step: Step) -> None:
        backward, weights = step.backward, self.weights
        gradients = weights.gradients()
        on_device = norms(list(gradients.values()))
        started = time.perf_counter()
        loss, found, *counts = to_host(backward.loss, on_device, *backward.tokens.values())
        step.waited_seconds = time.perf_counter() - started
        found = found / np.float32(backward.gradient_scale)
        step.grad_norms = weights.spread(gradients, found)
        step.tokens = dict(zip(backward.tokens, map(float, counts), strict=True))
        total = np.linalg.norm(found.astype(np.float64)) if gradients else MISSING
        step.rates = [
            MISSING if group.get("lr") is None else float(group["lr"]) * group.get(RATE_SCALE, 1)
            for group in self.subject.optimizer.param_groups
        ]
        step.loss = float(loss.mean())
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
        if len(gradients) < len(weights.names):
            absent = [name for index, name in enumerate(weights.names) if index not in gradients]
            step.gap(
                "gradients.grad_norm",
                f"No gradient reached {len(absent)} of the {len(weights.names)} trainable "
                f"parameters. The first is {absent[0]}.",
            )
