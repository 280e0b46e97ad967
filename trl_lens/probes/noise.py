"""How much of a step's gradient is signal, where accumulation tells it for free."""

from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trl_lens.anatomy.hooks import Hooks
from trl_lens.numerics.tensors import joined, wide
from trl_lens.probes.probe import Probe, Step, Subject
from trl_lens.schema.frames import is_missing
from trl_lens.schema.tables import NOISE


class Noise(Probe):
    """For `G`, the sum of `K` batches' gradients `g`, and `S = sum(norm(g)^2)`:

    signal_to_noise = K * (norm(G)^2 - S) / (K * S - norm(G)^2)

    Numerator and denominator are unbiased for the squared norm of the mean of `G` and for its
    variance (McCandlish et al. 2018), so a very noisy gradient can read below zero.
    """

    name = NOISE.name

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._hooks = Hooks()
        self._norms: dict[int, list[Tensor]] = defaultdict(list)
        self._accumulates = True

    def before_step(self, step: Step) -> None:
        self._norms.clear()
        if step.sampled and self._accumulates:
            self._hooks = Hooks()
            for index, parameter in enumerate(self.weights.parameters):
                if parameter.requires_grad:
                    self._hooks.on_gradient(parameter, partial(self._keep_norm, index))

    def measure(self, step: Step) -> None:
        self._hooks.remove()
        if not self._norms:
            return
        step.hook_seconds += self._hooks.seconds
        if self._hooks.error:
            raise self._hooks.error
        # The median, since an unused expert gets fewer gradients and a tied weight may get more.
        passes = int(np.median([len(found) for found in self._norms.values()]))
        pieces = joined([norm for found in self._norms.values() for norm in found]).cpu().double()
        squares = float(pieces.square().sum()) / step.backward.loss_scale**2
        self.pool(squares, partial(self._combine, step, passes))

    def _combine(self, step: Step, passes: int, squares: list[float]) -> None:
        ranks = self.weights.census.batches
        batches = passes * ranks
        if batches == 1:
            self._accumulates = False
            step.gap(self.name, "A step is one batch: it needs accumulation or several ranks.")
            return
        parts = np.mean(squares) / ranks  # The ranks' gradients are averaged, not added.
        whole = np.square(step.grad_norms[~is_missing(step.grad_norms)], dtype=np.float64).sum()
        ratio = batches * (whole - parts) / max(batches * parts - whole, 0.0) if parts else None
        step.emit(NOISE.at(step.number, batches=batches, signal_to_noise=ratio))

    def unhook(self) -> None:
        self._hooks.remove()

    def _keep_norm(self, index: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            dense = gradient.detach().to_dense()
            self._norms[index].append(torch.linalg.vector_norm(dense, dtype=wide(dense.dtype)))
