"""Short stand-ins for long tensors.

A *fold* cuts a vector into rows of `WIDTH`, gives each row a random sign and adds them up. It is
linear and keeps inner products, with an error of about `1 / sqrt(WIDTH)`, or 1.6%, of the product
of the norms. A vector that fits one row is kept exactly.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from trl_lens.numerics.tensors import wide

WIDTH = 4093
"""A prime, so that the columns of a matrix do not keep falling into the same buckets."""

_SAMPLE_SIZE = 1 << 14
_LONGEST_STRIDE = 251


class _Limits(NamedTuple):
    """In elements."""

    small: int
    """Below this, copying a tensor costs less than giving it operations of its own."""
    at_once: int
    """The most that is copied."""


_ON_CPU, _ON_ACCELERATOR = _Limits(1 << 15, 1 << 22), _Limits(1 << 24, 1 << 25)


def fold_each(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A fold of each. Those of equally long tensors can be compared."""
    folds: dict[int, Tensor] = {}
    for indices in _batches(tensors, lambda tensor: (tensor.dtype, tensor.shape)):
        if len(indices) == 1:
            folds[indices[0]] = _fold(tensors[indices[0]], seed=0)
        else:
            stack = torch.stack([tensors[index] for index in indices])
            folds.update(zip(indices, _fold_rows(stack.view(len(indices), -1)), strict=True))
    return [folds[index] for index in range(len(tensors))]


def fold_all(tensors: Sequence[Tensor], first_seed: int = 0) -> Tensor:
    """Folds whose sum is a fold of all `tensors` as one vector: shape (groups, `WIDTH`).

    They are kept apart so that the caller can subtract before it adds, which loses less. Two
    results can be compared if their seeds and kinds of device are equal, and added if their seeds
    are far apart.
    """
    folds = [
        _fold(_flatten_dense_tensors([tensors[index] for index in indices]), seed)
        for seed, indices in enumerate(_batches(tensors, lambda _: None), first_seed)
    ]
    folds = folds or [torch.zeros(WIDTH)]
    return torch.stack([folded.to(folds[0].device) for folded in folds])


def sample(tensor: Tensor) -> Tensor:
    """A view of evenly spaced elements: all of a small tensor, and up to every 251st of a large."""
    stride = _stride(size := tensor.numel())
    return tensor.contiguous().as_strided((-(-size // stride),), (stride,))


def _fold(tensor: Tensor, seed: int) -> Tensor:
    flat = tensor.reshape(-1)
    dtype = wide(flat.dtype)
    rows, left_over = divmod(len(flat), WIDTH)
    signs = _signs(rows + 1, seed, flat.device, dtype)
    folded = torch.nn.functional.pad(flat[rows * WIDTH :] * signs[rows:], (0, WIDTH - left_over))
    matrix = flat[: rows * WIDTH].view(rows, WIDTH)
    # In pieces, so that widening 16-bit weights never needs a second copy of a large tensor.
    step = rows + 1 if dtype == flat.dtype else _limits(flat.device).at_once // WIDTH
    for start in range(0, rows, step):
        piece = matrix[start : start + step]
        folded.addmv_(piece.to(dtype).T, signs[start : start + len(piece)])
    return folded


def _fold_rows(stack: Tensor) -> Tensor:
    """As `_fold` with seed 0, for each row of `stack`, which is overwritten."""
    rows, left_over = divmod(stack.shape[1], WIDTH)
    signs = _signs(rows + 1, 0, stack.device, stack.dtype)
    matrices = stack[:, : rows * WIDTH].unflatten(1, (rows, WIDTH))
    folded: Tensor = matrices.mul_(signs[:rows, None]).sum(dim=1, dtype=wide(stack.dtype))
    folded[:, :left_over].addcmul_(stack[:, rows * WIDTH :], signs[rows:])
    return folded


def _batches(tensors: Sequence[Tensor], kind: Callable[[Tensor], Hashable]) -> Iterator[list[int]]:
    """The tensors' indices: a large one's alone, and those of small ones of a `kind` together."""
    waiting: dict[Hashable, list[int]] = {}
    sizes: dict[Hashable, int] = {}
    for index, tensor in enumerate(tensors):
        size, device = tensor.numel(), tensor.device
        limits, key = _limits(device), (device, kind(tensor))
        if size >= limits.small:
            yield [index]
            continue
        if sizes.get(key, 0) + size > limits.at_once:
            del sizes[key]
            yield waiting.pop(key)
        waiting.setdefault(key, []).append(index)
        sizes[key] = sizes.get(key, 0) + size
    yield from waiting.values()


@cache
def _limits(device: torch.device) -> _Limits:
    return _ON_CPU if device.type == "cpu" else _ON_ACCELERATOR


@cache
def _signs(count: int, seed: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return (torch.randint(2, (count,), generator=generator, device="cpu") * 2 - 1).to(device, dtype)


@cache
def _stride(size: int) -> int:
    """Coprime with the size, so that the sample visits every column."""
    longest = max(1, min(_LONGEST_STRIDE, size // _SAMPLE_SIZE))
    return next(stride for stride in range(longest, 0, -1) if math.gcd(stride, size) == 1)
