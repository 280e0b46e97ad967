"""What one pass through a block showed."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from trl_lens.anatomy.anatomy import Block
from trl_lens.anatomy.hooks import Hooks
from trl_lens.numerics.tensors import wide
from trl_lens.ranks.shards import local

Listener = Callable[[Tensor], None]


def precise(tensor: Tensor, *, copy: bool = False) -> Tensor:
    """This rank's part of `tensor`, detached and in at least 32 bits."""
    return local(tensor.detach()).to(wide(tensor.dtype), copy=copy)


class Gradient:
    """A gradient that the backward pass will bring, if `expected`."""

    def __init__(self, *, expected: bool) -> None:
        self.expected = expected
        self._listeners: list[Listener] = []

    @classmethod
    def of(cls, tensor: Tensor, hooks: Hooks) -> "Gradient":
        gradient = cls(expected=tensor.requires_grad)
        if gradient.expected:
            hooks.on_gradient(tensor, gradient.deliver)
        return gradient

    def listen(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def deliver(self, gradient: Tensor | None) -> None:
        if gradient is not None and self._listeners:
            gradient = precise(gradient)
            for listener in self._listeners:
                listener(gradient)


@dataclass(frozen=True, eq=False)
class Tap:
    """The residual stream at one place."""

    value: Tensor
    gradient: Gradient

    @classmethod
    def on(cls, tensor: Tensor, hooks: Hooks) -> "Tap":
        # A copy, since the block may go on to change the tensor in place.
        return cls(precise(tensor, copy=True), Gradient.of(tensor, hooks))


@dataclass(frozen=True)
class Crossing:
    """The stream before and after a branch, or the whole block, wrote to it."""

    branch: str
    before: Tap
    after: Tap


@dataclass(frozen=True)
class AttentionCall:
    """One attention, as the kernel saw it: after rotary positions, norms and masks."""

    shape: tuple[int, int, int, int]
    """(batch, heads, queries, keys)."""
    width: int
    """Of one head's output."""
    logits: Callable[[slice], Tensor]
    """The masked logits of the queries at the given positions."""
    context: Gradient
    """At the heads' output, which is the output projection's input: (batch, heads, queries, d)."""


@dataclass(frozen=True)
class BlockPass:
    block: Block
    real_tokens: Tensor | None
    """True for the tokens that are not padding, or None if all are."""
    crossings: list[Crossing]
    """The whole block first, then its branches."""
    attentions: list[AttentionCall] = field(default_factory=list)
    routes: list[Tensor] = field(default_factory=list)
    """The experts that each token was sent to: (tokens, choices)."""
