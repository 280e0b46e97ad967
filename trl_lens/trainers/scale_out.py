"""What wrappers, ranks and loss scaling mean for the lens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

SEVERAL_RANKS = "Batches are not replayed when training runs in several processes."


def ranks() -> int:
    distributed = torch.distributed
    return distributed.get_world_size() if distributed.is_initialized() else 1


def is_first_rank() -> bool:
    return ranks() == 1 or torch.distributed.get_rank() == 0


def as_first_rank_says(flag: bool, device: torch.device) -> bool:
    """The first rank's `flag`. Every rank must ask."""
    if ranks() == 1:
        return flag
    shared = torch.tensor(int(flag), device=device)
    torch.distributed.broadcast(shared, src=0)
    return bool(shared)


def why_unreadable(model: nn.Module) -> str | None:
    """Why the weights and gradients of `model`, as wrapped for training, cannot be read."""
    wrappers = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    if "DeepSpeedEngine" in wrappers:
        return "DeepSpeed keeps the gradients to itself."
    sharded = any(type(parameter.data).__name__ == "DTensor" for parameter in model.parameters())
    if sharded or wrappers & {"FullyShardedDataParallel", "FSDPModule"}:
        return "The weights are sharded over ranks."
    return None


def why_untraceable(model: nn.Module) -> str | None:
    """Why hooks must stay off `model`, as wrapped for training."""
    for module in model.modules():
        if hasattr(module, "_orig_mod") or module._compiled_call_impl is not None:
            return "The model is compiled, and watching its passes would change them."
        if isinstance(module, nn.DataParallel):
            return "DataParallel runs copies of the model in threads. Use DDP."
    return None


def bare(optimizer: Any) -> Optimizer:
    """The torch optimiser inside Accelerate's and DeepSpeed's wrappers."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Scales:
    loss: float = 1.0
    gradients: float = 1.0


def scales(optimizer: Any) -> Scales:
    """The fp16 loss scale of an Accelerate optimiser, and whether gradients still carry it."""
    scaler = getattr(optimizer, "scaler", None)
    if scaler is None or not scaler.is_enabled():
        return Scales()
    state = scaler._per_optimizer_states.get(id(bare(optimizer)))
    unscaled = state is not None and state["stage"].name == "UNSCALED"
    scale = scaler.get_scale()
    return Scales(scale, 1.0 if unscaled else scale)
