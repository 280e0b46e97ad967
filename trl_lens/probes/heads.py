"""Each attention head's gradient, entropy and largest logit."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_lens.anatomy.anatomy import Block, is_attention
from trl_lens.anatomy.branches import branch_name
from trl_lens.anatomy.taps import AttentionCall, BlockPass
from trl_lens.numerics.tensors import to_host
from trl_lens.probes.probe import Step
from trl_lens.probes.weights import Weights
from trl_lens.ranks.shards import splits
from trl_lens.schema.frames import MISSING, Floats, is_missing
from trl_lens.schema.tables import HEADS

# Attention is recomputed in the open, so its cost is bounded: by the queries that are looked at in
# a sequence, and by the logits that are held at once.
_MOST_QUERIES = 1024
_LOGITS_AT_ONCE = 1 << 22


@dataclass
class _Pass:
    """One micro-batch's figures, each of shape (heads,)."""

    entropy_sum: Tensor
    largest: Tensor
    queries: Tensor
    width: int
    """Of all these heads' outputs together."""
    squared_gradient: Tensor | None = None

    def keep_gradient(self, gradient: Tensor) -> None:
        self.squared_gradient = gradient.square().sum(dim=(0, 2, 3))


class _Share(NamedTuple):
    sums: dict[tuple[str, str], dict[int, Floats]]
    """`_summed`, by block and branch, and by the number of the rank's first head."""
    opaque: list[str]
    saw_blocks: bool


class HeadTally:
    """Pools the real queries of a step's micro-batches."""

    def __init__(self) -> None:
        self._passes: dict[Block, dict[str, list[_Pass]]] = {}

    def observe(self, seen: BlockPass) -> None:
        branches = self._passes.setdefault(seen.block, defaultdict(list))
        for ordinal, call in enumerate(seen.attentions, start=1):
            found = _forward(call, seen.real_tokens)
            call.context.listen(found.keep_gradient)
            branches[branch_name(True, ordinal)].append(found)

    def share(self, step: Step, weights: Weights) -> _Share:
        blocks = [block for block in weights.anatomy.blocks if block in self._passes]
        sums = {
            (block.name, branch): {
                _first_head(block, passes[0]): _summed(passes, step.backward.loss_scale)
            }
            for block in blocks
            for branch, passes in self._passes[block].items()
        }
        opaque = [
            block.name
            for block in blocks
            if not self._passes[block] and any(map(is_attention, block.module.modules()))
        ]
        return _Share(sums, opaque, bool(blocks))

    def emit(self, step: Step, weights: Weights, shares: list[_Share]) -> None:
        labels, figures, without_gradient = [], [], []
        for place in dict.fromkeys(place for share in shares for place in share.sums):
            parts = [share.sums.get(place, {}) for share in shares]
            for first in sorted({first for part in parts for first in part}):
                ranks = np.array([part[first] for part in parts if first in part])
                figures.append(_combined(ranks, weights.census.batches))
                labels += [(*place, str(first + head)) for head in range(ranks.shape[2])]
            if is_missing(figures[-1][0]).all():
                without_gradient.append(place[0])
        if figures:
            names, branches, heads = zip(*labels, strict=True)
            grad_norm, entropy, max_logit = np.concatenate(figures, axis=1)
            step.emit(
                HEADS.at(
                    step.number,
                    block=names,
                    branch=branches,
                    head=heads,
                    grad_norm=grad_norm,
                    entropy=entropy,
                    max_logit=max_logit,
                )
            )
        opaque = list(dict.fromkeys(name for share in shares for name in share.opaque))
        step.gap_in(opaque, "heads", "its attention kernel is opaque; SDPA and eager are not")
        step.gap_in(without_gradient, "heads.grad_norm", "no gradient came back to its heads")
        if any(share.saw_blocks for share in shares) and not figures and not opaque:
            step.gap("heads", "The blocks have no attention.")


def _forward(call: AttentionCall, real_tokens: Tensor | None) -> _Pass:
    batch, heads, queries, keys = call.shape
    if real_tokens is None or real_tokens.shape != (batch, queries):
        real_tokens = torch.ones(batch, queries, dtype=torch.bool, device=call.device)
    positions = torch.arange(0, queries, math.ceil(queries / _MOST_QUERIES), device=call.device)
    entropies, largest = [], []
    for some in positions.split(max(1, _LOGITS_AT_ONCE // (batch * heads * keys))):
        logits = call.logits(some)
        padding = ~real_tokens[:, None, some]
        entropy = torch.special.entr(logits.softmax(dim=-1)).sum(dim=-1)
        entropies.append(entropy.masked_fill(padding, 0).sum(dim=(0, 2)))
        largest.append(logits.amax(dim=-1).masked_fill(padding, -math.inf).amax(dim=(0, 2)))
    return _Pass(
        torch.stack(entropies).sum(dim=0),
        torch.stack(largest).amax(dim=0),
        real_tokens[:, positions].sum().expand(heads),
        heads * call.width,
    )


def _first_head(block: Block, seen: _Pass) -> int:
    """Under tensor parallelism, a rank's heads are those of its columns of the output matrix."""
    for parameter in block.module.parameters():
        for axis, place, pieces in splits(parameter):
            if axis == 1 and parameter.shape[1] == pieces * seen.width:
                return place * len(seen.largest)
    return 0


def _summed(passes: list[_Pass], loss_scale: float) -> Floats:
    """(4, heads): the squared gradient, the entropies' sum, the queries and the largest logit."""
    squares = [one.squared_gradient for one in passes if one.squared_gradient is not None]
    passes = [one for one in passes if one.squared_gradient is not None or not squares]
    entropy_sum, queries, largest, *squared = to_host(
        torch.stack([one.entropy_sum for one in passes]).sum(dim=0),
        torch.stack([one.queries for one in passes]).sum(dim=0),
        torch.stack([one.largest for one in passes]).amax(dim=0),
        *squares,
    )
    square = np.sum(squared, axis=0) / loss_scale**2 if squared else np.full_like(largest, MISSING)
    return np.stack([square, entropy_sum, queries, largest])


def _combined(ranks: Floats, batches: int) -> Floats:
    """(3, heads): the gradient's norm, the mean entropy and the largest logit."""
    squares, entropy_sums, queries, largest = ranks.swapaxes(0, 1)
    grad_norm = np.where(is_missing(squares[0]), squares[0], np.sqrt(squares.mean(0) / batches))
    return np.stack([grad_norm, entropy_sums.sum(0) / queries.sum(0), largest.max(0)])
