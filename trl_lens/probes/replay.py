"""Evaluates a replayed loss at other weights than the model's own."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from statistics import median
from typing import NoReturn, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from trl_lens.numerics.tensors import wide
from trl_lens.probes.guard.guard import Guard, outside_training
from trl_lens.probes.guard.precision import all_32_bits
from trl_lens.probes.passes import gradients_of
from trl_lens.training.random_state import RandomState
from trl_lens.training.step import Loss, NotMeasuredError, Objective, Replay
from trl_lens.training.weights import Direction, Weights

T = TypeVar("T")
Offset = tuple[float, Direction]

_SECONDS_BEFORE_PROGRESS = 2.0
_SCALE_STEP = 16
_ORDINARY_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class ReplayContext:
    """The real weights are never written to. The parameters point at substitutes for a while.

    Shards cannot be pointed elsewhere, so they are overwritten, and restored from a copy. Either
    way the device holds one more copy of the trainable parameters, and one for a gradient while
    the caller keeps it. Losses and gradients are those of all ranks' batches together.
    """

    def __init__(
        self,
        weights: Weights,
        objective: Objective,
        guard: Guard,
        randomness: RandomState,
        bar: "tqdm[NoReturn]",
        deadline: float,
    ) -> None:
        self.weights = weights
        self.objective = objective
        self._live = [value.data for value in weights.values()]
        self.centre = [v.clone() for v in self._live] if weights.is_sharded else self._live
        """The real weights."""
        self.evaluations = 0
        self._guard, self._randomness = guard, randomness
        self._bar, self._deadline = bar, deadline
        self._timings: dict[bool, list[tuple[bool, float]]] = {False: [], True: []}
        """Without a gradient and with: whether each pass was watched, and its seconds."""
        self._substitutes: list[Tensor] = []
        self._fp16_scale = float(_SCALE_STEP**4)
        self._ranks = weights.ranks
        mean_weight = self._ranks.total(objective.weight, "a batch's weight") / self._ranks.size
        self._weight = objective.weight / float(mean_weight) if mean_weight else 1.0
        if objective.prepare:
            self.inspect(objective.prepare)

    def loss(self, *offsets: Offset) -> float:
        """The loss at the real weights plus each `length * direction`."""
        with self._timed(with_gradient=False):
            return self._loss_with(self._displaced(offsets))

    def loss_at(self, point: Direction) -> float:
        """The loss at other weights, such as a snapshot on the host."""
        for substitute, tensor in zip(self._own_substitutes(), point, strict=True):
            substitute.copy_(tensor)
        return self.loss_with(self._substitutes)

    def loss_with(self, tensors: Direction) -> float:
        """The loss with `tensors`, which match the parameters in device and dtype, as weights."""
        with self._timed(with_gradient=False):
            return self._loss_with(tensors)

    def gradient(self, *offsets: Offset, of: Loss | None = None) -> tuple[float, list[Tensor]]:
        """The loss and its gradient."""
        while True:
            with self._timed(with_gradient=True):
                loss, gradient = self._gradient(offsets, of)
            scale = self._loss_scale()
            if scale == 1 or not math.isfinite(loss):
                return loss, gradient
            if math.isfinite(self.weights.norm(gradient)):
                return loss, [piece / scale for piece in gradient]
            self._fp16_scale /= _SCALE_STEP

    @property
    def resolution(self) -> float:
        """The machine epsilon of the coarsest type that the passes so far have computed in."""
        floats = [dtype for dtype in self._guard.dtypes if dtype in _ORDINARY_FLOATS]
        return max(torch.finfo(dtype).eps for dtype in floats or [self.weights.dtype])

    def terms(self) -> Mapping[str, Loss]:
        return self.inspect(self.objective.terms)

    def inspect(self, work: Callable[[], T], *, is_typical: bool = False) -> T:
        """The result of any other `work` that may run the model, at the weights last used."""
        with self._one_pass(is_typical=is_typical):
            return work()

    def pass_seconds(self, *, with_gradient: bool = False) -> float:
        """On this rank so far. A pass that was watched counts only while there is no other."""
        timings = self._timings[with_gradient] or self._timings[not with_gradient]
        return median([s for watched, s in timings if not watched] or [s for _, s in timings])

    def affords(self, share: float, least: int, most: int, *, with_gradient: bool = False) -> int:
        """How many passes fit into a `share` of the time that is left. All ranks must ask."""
        left = share * (self._deadline - time.perf_counter())
        fitting = left / max(self.pass_seconds(with_gradient=with_gradient), 1e-9)
        return min(self._ranks.gather(int(min(max(fitting, least), most)), "the time left"))

    def reset(self) -> None:
        """Point the parameters at the real weights, and free the substitutes."""
        self._point_at(self.centre)
        self._substitutes = []

    def _loss_scale(self) -> float:
        """Small gradients underflow in fp16, so the loss is scaled up as training's is."""
        return self._fp16_scale if torch.float16 in self._guard.dtypes else 1

    def _loss_with(self, tensors: Direction) -> float:
        self._point_at(tensors)
        with torch.no_grad(), self._one_pass():
            loss = self.objective.loss().mean()
        return self._mean(loss)

    def _gradient(self, offsets: tuple[Offset, ...], of: Loss | None) -> tuple[float, list[Tensor]]:
        self._point_at(self._displaced(offsets))
        with torch.enable_grad(), self._one_pass():
            loss = (of or self.objective.loss)().mean()
            if not loss.requires_grad:
                raise NotMeasuredError("The replayed loss has no gradient.")
            found = gradients_of(
                self._weight * self._loss_scale() * loss.to(wide(loss.dtype)), self.weights
            )
        gradient = [
            torch.zeros_like(real) if piece is None else piece
            for piece, real in zip(found, self.centre, strict=True)
        ]
        if self._ranks.size > 1 and not self.weights.is_sharded:
            for index, piece in enumerate(gradient):
                gradient[index] = piece.contiguous() / self._ranks.size
            self._ranks.meet("a gradient")
            for piece in gradient:
                torch.distributed.all_reduce(piece)
        return self._mean(loss), gradient

    @contextmanager
    def _timed(self, *, with_gradient: bool) -> Iterator[None]:
        watched, started = self._guard.watches(with_gradient), time.perf_counter()
        yield
        self._timings[with_gradient].append((watched, time.perf_counter() - started))

    @contextmanager
    def _one_pass(self, *, is_typical: bool = True) -> Iterator[None]:
        # Any randomness left in eval mode is then the same at every point.
        self._randomness.restore()
        self.evaluations += 1
        self._bar.update()
        with self._guard.one_pass(is_typical=is_typical):
            yield

    def _mean(self, loss: Tensor) -> float:
        own = self._weight * float(loss.detach()) if self._weight else 0.0
        return float(self._ranks.total(own, "a loss")) / self._ranks.size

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
        if not self._substitutes:
            sharded = self.weights.is_sharded
            self._substitutes = self._live if sharded else list(map(torch.empty_like, self.centre))
        return self._substitutes

    def _point_at(self, tensors: Direction) -> None:
        # What FSDP has gathered would be used again, whatever the shards now hold.
        for module in self.weights.fsdp_modules:
            module.reshard()
        if not self.weights.is_sharded:
            for parameter, tensor in zip(self.weights.parameters, tensors, strict=True):
                parameter.data = tensor
        elif tensors is not self._live:
            torch._foreach_copy_(self._live, list(tensors))
        torch.clear_autocast_cache()


@contextmanager
def replaying(
    weights: Weights, source: Replay | str, task: str, seconds: float = math.inf
) -> Iterator[ReplayContext]:
    """It leaves no trace, even if its user fails. Long work shows a bar named `task`.

    Its user should be done within `seconds`, and learns from `affords` what fits.
    """
    deadline = time.perf_counter() + seconds
    if isinstance(source, str):
        raise NotMeasuredError(source)
    if not weights.size:
        raise NotMeasuredError("The model has no trainable parameter.")
    weights.ranks.meet("a replay")
    with (
        outside_training(weights.anatomy.model, in_eval_mode=True) as randomness,
        all_32_bits(),
        source() as objective,
        closing(Guard(weights, objective.owners)) as guard,
        tqdm(
            desc=f"trl-lens: {task}",
            unit=" passes",
            leave=False,
            mininterval=1,
            delay=_SECONDS_BEFORE_PROGRESS,
            disable=weights.ranks.index > 0,
        ) as bar,
    ):
        replay = ReplayContext(weights, objective, guard, randomness, bar, deadline)
        try:
            yield replay
        finally:
            replay.reset()
