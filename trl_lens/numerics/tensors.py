"""Many tensors at once: their norms, and their way to the host."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


def wide(dtype: torch.dtype) -> torch.dtype:
    """`dtype`, or 32 bits if it has fewer."""
    return torch.promote_types(dtype, torch.float32)


def device_of(model: nn.Module) -> torch.device:
    """The first device on which `model` has weights."""
    return next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor's Euclidean norm, in 32 bits, with one launch for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    found: dict[int, Tensor] = {}
    for (_, dtype), indices in groups.items():
        group = [tensors[index] for index in indices]
        found.update(zip(indices, torch._foreach_norm(group, 2, dtype=wide(dtype)), strict=True))
    ordered = [found[index] for index in range(len(tensors))]
    return torch.stack(ordered).float() if len(groups) == 1 else joined(ordered)


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """All the elements of `tensors` in one 32-bit vector, on the first one's device."""
    if not tensors:
        return torch.empty(0)
    return torch.cat([t.detach().to(tensors[0].device, torch.float32).flatten() for t in tensors])


def to_host(*tensors: Tensor) -> list[NDArray[np.float32]]:
    """The tensors as arrays, at the price of one wait for the device."""
    flat = joined(tensors).cpu().numpy()
    ends = np.cumsum([tensor.numel() for tensor in tensors])
    return [
        part.reshape(tensor.shape)
        for part, tensor in zip(np.split(flat, ends), tensors, strict=False)
    ]
