"""Evaluates a replayed loss at other weights than the model's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor
from tqdm.auto import tqdm

from trl_lens.numerics.tensors import wide
from trl_lens.probes.isolation import RandomState, undisturbed
from trl_lens.probes.probe import Loss, NotMeasuredError, Objective, Replay
from trl_lens.probes.weights import Direction, Weights

Offset = tuple[float, Direction]

_SECONDS_BEFORE_PROGRESS = 2.0


class Bench:
    """The real weights are never written to. The parameters point at substitutes for a while.

    The device holds one copy of the trainable parameters for the substitutes, and one for a
    gradient while the caller keeps it.
    """

    def __init__(
        self, weights: Weights, objective: Objective, randomness: RandomState, bar: "tqdm[NoReturn]"
    ) -> None:
        self.weights = weights
        self.objective = objective
        self.centre = [parameter.data for parameter in weights.parameters]
        """The real weights."""
        self.evaluations = 0
        self._randomness = randomness
        self._bar = bar
        self._substitutes: list[Tensor] = []

    def loss(self, *offsets: Offset) -> float:
        """The loss at the real weights plus each `length * direction`."""
        return self.loss_with(self._displaced(offsets))

    def loss_at(self, point: Direction) -> float:
        """The loss at other weights, such as a snapshot on the host."""
        for substitute, tensor in zip(self._own_substitutes(), point, strict=True):
            substitute.copy_(tensor)
        return self.loss_with(self._substitutes)

    def loss_with(self, tensors: Direction) -> float:
        """The loss with `tensors`, which match the parameters in device and dtype, as weights."""
        self._point_at(tensors)
        with torch.no_grad():
            return float(self._evaluate(self.objective.loss))

    def gradient(self, *offsets: Offset, of: Loss | None = None) -> tuple[float, list[Tensor]]:
        """The loss and its gradient. No parameter's `grad` is touched."""
        self._point_at(self._displaced(offsets))
        parameters = self.weights.parameters
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        with torch.enable_grad():
            loss = self._evaluate(of or self.objective.loss)
            if not loss.requires_grad:
                raise NotMeasuredError("The replayed loss has no gradient.")
            found = torch.autograd.grad(loss, trainable, materialize_grads=True)
        gradients = dict(zip(trainable, found, strict=True))
        return float(loss.detach()), [
            gradients[p].to_dense() if p in gradients else torch.zeros_like(p) for p in parameters
        ]

    def reset(self) -> None:
        """Point the parameters at the real weights, and free the substitutes."""
        self._point_at(self.centre)
        self._substitutes = []

    def _evaluate(self, loss: Loss) -> Tensor:
        # Any randomness left in eval mode is then the same at every point.
        self._randomness.restore()
        self.evaluations += 1
        self._bar.update()
        return loss().mean()

    def _displaced(self, offsets: tuple[Offset, ...]) -> list[Tensor]:
        offsets = tuple(offset for offset in offsets if offset[0])
        if not offsets:
            return self.centre
        for index, substitute in enumerate(self._own_substitutes()):
            real = self.centre[index]
            # 16-bit weights are rounded once, after the whole sum.
            narrow = real.dtype != wide(real.dtype)
            total = torch.empty_like(real, dtype=torch.float32) if narrow else substitute
            base = real
            for length, direction in offsets:
                base = torch.add(base, direction[index].to(real.device), alpha=length, out=total)
            if narrow:
                substitute.copy_(total)
        return self._substitutes

    def _own_substitutes(self) -> list[Tensor]:
        self._substitutes = self._substitutes or [torch.empty_like(t) for t in self.centre]
        return self._substitutes

    def _point_at(self, tensors: Direction) -> None:
        for parameter, tensor in zip(self.weights.parameters, tensors, strict=True):
            parameter.data = tensor
        torch.clear_autocast_cache()


@contextmanager
def bench_for(weights: Weights, replay: Replay | str, task: str) -> Iterator[Bench]:
    """A bench that leaves no trace, even if its user fails. Long work shows a bar named `task`."""
    if isinstance(replay, str):
        raise NotMeasuredError(replay)
    if not weights.size:
        raise NotMeasuredError("The model has no trainable parameter.")
    with (
        undisturbed(weights.anatomy.model) as randomness,
        replay() as objective,
        tqdm(
            desc=f"trl-lens: {task}", unit=" passes", leave=False, delay=_SECONDS_BEFORE_PROGRESS
        ) as bar,
    ):
        bench = Bench(weights, objective, randomness, bar)
        try:
            yield bench
        finally:
            bench.reset()
