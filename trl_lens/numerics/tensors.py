"""Many tensors at once: their norms, and their way to the host."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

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


def joined(tensors: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
    """All the elements of `tensors` in one new vector, on the first one's device."""
    if not tensors:
        return torch.empty(0, dtype=dtype)
    if len({(tensor.device, tensor.dtype) for tensor in tensors}) > 1:
        tensors = [tensor.to(tensors[0].device, dtype) for tensor in tensors]
    return torch.cat([t if t.ndim == 1 else t.reshape(-1) for t in tensors]).detach().to(dtype)


def to_host(*tensors: Tensor) -> list[NDArray[np.float32]]:
    """The tensors as arrays, at the price of one wait for the device."""
    flat = joined(tensors).cpu().numpy()
    ends = pairwise(accumulate((tensor.numel() for tensor in tensors), initial=0))
    return [flat[a:b].reshape(tensor.shape) for (a, b), tensor in zip(ends, tensors, strict=True)]


def host_copies(tensors: Iterable[Tensor | None]) -> dict[Tensor, NDArray[np.float32]]:
    """`to_host`, by tensor."""
    present = [tensor for tensor in tensors if tensor is not None]
    return dict(zip(present, to_host(*present), strict=True))
