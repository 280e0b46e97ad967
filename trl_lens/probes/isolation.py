"""Puts back whatever running the model again would change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trl_lens.ranks.shards import fsdp_modules
from trl_lens.training.random_state import RandomState

# Buffers that a forward pass changes are small: running statistics, counters, rotary tables.
# The large ones are masks and quantised weights.
_LARGEST_BUFFER = 1 << 20


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[RandomState]:
    """Eval mode for a while. Then attributes, buffers, hooks and random state are restored."""
    randomness = RandomState(parameter.device for parameter in model.parameters())
    modules = [(m, dict(vars(m)), set(m._forward_hooks), dict(m._buffers)) for m in model.modules()]
    buffers = [(b, b.clone()) for b in model.buffers() if b.numel() <= _LARGEST_BUFFER]
    try:
        # The flags alone: an overridden `eval` may do more, such as merge an adapter's weights.
        for module, *_ in modules:
            # On some CPUs, a 4-bit layer in eval mode repacks its weights for inference, for good.
            module.training &= type(module).__module__.startswith("bitsandbytes.")
        with torch.compiler.set_stance("force_eager"), _without_ddp():
            yield randomness
    finally:
        for sharded in fsdp_modules(model):
            sharded.reshard()
        for module, attributes, hooks, own_buffers in modules:
            vars(module).update(attributes)
            for name in vars(module).keys() - attributes:
                del vars(module)[name]
            module._buffers.update(own_buffers)
            # TRL's reference pass leaves a hook on the embedding each time.
            for added in module._forward_hooks.keys() - hooks:
                del module._forward_hooks[added]
        for buffer, saved in buffers:
            buffer.data.copy_(saved)
        randomness.restore()


@contextmanager
def all_32_bits() -> Iterator[None]:
    """TF32 rounds the weights to 11 bits as it multiplies, which drowns small offsets in noise."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    rounding = [backend for backend in backends if backend.fp32_precision == "tf32"]
    for backend in rounding:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend in rounding:
            backend.fp32_precision = "none"  # It may have been inherited, and should be again.
            if backend.fp32_precision != "tf32":
                backend.fp32_precision = "tf32"


@contextmanager
def _without_ddp() -> Iterator[None]:
    """DDP's `forward` talks to the other ranks, and then expects a real backward pass.

    The class is changed, since a user's loss may call a wrapper that the lens was not given.
    """

    def forward(self: DistributedDataParallel, *arguments: Any, **keywords: Any) -> Any:
        return self.module(*arguments, **keywords)

    original = DistributedDataParallel.forward
    DistributedDataParallel.forward = forward  # type: ignore[method-assign]
    try:
        yield
    finally:
        DistributedDataParallel.forward = original  # type: ignore[method-assign]
