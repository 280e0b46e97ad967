"""Short stand-ins for long tensors.

A *fold* cuts a vector into rows of `WIDTH`, gives each row a random sign and adds them up. It is
linear and keeps inner products, with an error of about `1 / sqrt(WIDTH)`, or 1.6%, of the product
of the norms. A vector that fits one row is kept exactly.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from trl_lens.numerics.tensors import wide

WIDTH = 4093
"""A prime, so that the columns of a matrix do not keep falling into the same buckets."""

_ROWS_AT_ONCE = 1024
_SMALL = 1 << 17
_SAMPLE_SIZE = 1 << 14
_LONGEST_STRIDE = 251


def fold(tensor: Tensor, seed: int = 0) -> Tensor:
    """A fold of `tensor`. Folds can be compared if their seeds are equal, and added if not."""
    flat = tensor.detach().reshape(-1)
    dtype = wide(flat.dtype)
    rows, left_over = divmod(len(flat), WIDTH)
    signs = _signs(rows + 1, seed, flat.device, dtype)
    folded = torch.zeros(WIDTH, dtype=dtype, device=flat.device)
    folded[:left_over] = flat[rows * WIDTH :] * signs[rows]
    matrix = flat[: rows * WIDTH].view(rows, WIDTH)
    # In pieces, so that widening 16-bit weights never needs a second copy of a large tensor.
    for start in range(0, rows, _ROWS_AT_ONCE):
        piece = matrix[start : start + _ROWS_AT_ONCE]
        folded.addmv_(piece.to(dtype).T, signs[start : start + len(piece)])
    return folded


def fold_all(tensors: Sequence[Tensor], first_seed: int = 0) -> Tensor:
    """Folds whose sum is a fold of all `tensors` as one vector: shape (groups, `WIDTH`).

    They are kept apart so that the caller can subtract before it adds, which loses less.
    """
    folds = [fold(group, seed) for seed, group in enumerate(_grouped(tensors), first_seed)]
    folds = folds or [torch.zeros(WIDTH)]
    return torch.stack([folded.to(folds[0].device) for folded in folds])


def sample(tensor: Tensor) -> Tensor:
    """A view of evenly spaced elements: all of a small tensor, and up to every 251st of a large."""
    return tensor.detach().reshape(-1)[:: _stride(tensor.numel())]


def _grouped(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Large tensors alone, small ones joined, since a launch costs more than they do."""
    small: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if tensor.numel() >= _SMALL:
            yield tensor
            continue
        if small and (size >= _ROWS_AT_ONCE * WIDTH or tensor.device != small[0].device):
            yield torch.cat(small)
            small, size = [], 0
        small.append(tensor.detach().reshape(-1))
        size += tensor.numel()
    if small:
        yield torch.cat(small)


@cache
def _signs(count: int, seed: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return (torch.randint(2, (count,), generator=generator, device="cpu") * 2 - 1).to(device, dtype)


@cache
def _stride(size: int) -> int:
    """Coprime with the size, so that the sample visits every column."""
    longest = max(1, min(_LONGEST_STRIDE, size // _SAMPLE_SIZE))
    return next(stride for stride in range(longest, 0, -1) if math.gcd(stride, size) == 1)
