"""Each attention head's gradient, entropy and largest logit."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_lens.anatomy.anatomy import Block, is_attention
from trl_lens.anatomy.branches import branch_name
from trl_lens.anatomy.taps import AttentionCall, BlockPass
from trl_lens.numerics.tensors import host_copies
from trl_lens.probes.probe import Step
from trl_lens.probes.weights import Weights
from trl_lens.ranks.shards import splits
from trl_lens.schema.frames import MISSING, Floats, is_missing
from trl_lens.schema.tables import HEADS

# Attention is recomputed in the open, so its cost is bounded: by the queries that are looked at in
# a sequence, and by the logits that are held at once.
_MOST_QUERIES = 128
_LOGITS_AT_ONCE = 1 << 24


@dataclass
class _Pass:
    """One micro-batch's figures."""

    forward: Tensor
    """(3, heads): the entropies' sum, the number of queries and the largest logit."""
    width: int
    """Of all these heads' outputs together."""
    gradient: Tensor | None = None
    """(heads,): its norms."""

    def keep_gradient(self, gradient: Tensor) -> None:
        self.gradient = torch.linalg.vector_norm(gradient, dim=-1).norm(dim=(0, 2))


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
        places = {
            (block, branch): [one for one in passes if one.gradient is not None] or passes
            for block in blocks
            for branch, passes in self._passes[block].items()
        }
        every = [one for passes in places.values() for one in passes]
        on_host = host_copies(part for one in every for part in (one.forward, one.gradient))
        scale = step.backward.loss_scale
        sums = {
            (block.name, branch): {
                _first_head(block, passes[0], weights): _summed(passes, on_host, scale)
            }
            for (block, branch), passes in places.items()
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
    stride = math.ceil(queries / _MOST_QUERIES)
    chosen = slice(stride // 2, queries, stride)
    reach = stride * max(1, _LOGITS_AT_ONCE // (batch * heads * keys))
    pieces = []
    for first in range(chosen.start, queries, reach):
        logits = call.logits(slice(first, first + reach, stride))
        largest, weights = logits.amax(dim=-1), logits.softmax(dim=-1)
        entropy = torch.special.entr(weights, out=weights).sum(dim=-1)
        pieces.append(torch.stack([entropy, torch.ones_like(entropy), largest]))
    by_query = torch.cat(pieces, dim=-1)
    summed, largest = by_query[:2], by_query[2:]
    if real_tokens is not None and real_tokens.shape == (batch, queries):
        padding = ~real_tokens[:, None, chosen]
        summed, largest = summed.masked_fill(padding, 0), largest.masked_fill(padding, -math.inf)
    return _Pass(torch.cat([summed.sum(dim=(1, 3)), largest.amax(dim=(1, 3))]), heads * call.width)


def _first_head(block: Block, seen: _Pass, weights: Weights) -> int:
    """Under tensor parallelism, a rank's heads are those of its columns of the output matrix."""
    for parameter in block.module.parameters() if weights.ranks.size > 1 else ():
        for axis, place, pieces in splits(parameter):
            if axis == 1 and parameter.shape[1] == pieces * seen.width:
                return place * seen.forward.shape[1]
    return 0


def _summed(passes: list[_Pass], on_host: Mapping[Tensor, Floats], loss_scale: float) -> Floats:
    """(4, heads): the squared gradient, the entropies' sum, the queries and the largest logit."""
    forward = np.array([on_host[one.forward] for one in passes])
    norms = np.array([on_host[one.gradient] for one in passes if one.gradient is not None])
    largest = forward[:, 2].max(axis=0)
    squares = np.square(norms / loss_scale).sum(0) if len(norms) else np.full_like(largest, MISSING)
    return np.stack([squares, *forward[:, :2].sum(axis=0), largest])


def _combined(ranks: Floats, batches: int) -> Floats:
    """(3, heads): the gradient's norm, the mean entropy and the largest logit."""
    squares, entropy_sums, queries, largest = ranks.swapaxes(0, 1)
    grad_norm = np.where(is_missing(squares[0]), squares[0], np.sqrt(squares.mean(0) / batches))
    return np.stack([grad_norm, entropy_sums.sum(0) / queries.sum(0), largest.max(0)])
