"""Each expert's gradient and its share of the tokens."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from trl_lens.anatomy.anatomy import Block
from trl_lens.anatomy.experts import expert_count, experts_of
from trl_lens.anatomy.taps import BlockPass, precise
from trl_lens.numerics.tensors import to_host
from trl_lens.probes.probe import Step
from trl_lens.probes.weights import Weights
from trl_lens.ranks.shards import first_row
from trl_lens.schema.frames import MISSING, Floats
from trl_lens.schema.tables import EXPERTS

_Share = dict[str, tuple[Floats, list[Floats]]]
"""By block: each expert's tokens, and its squared gradient in each parameter that is counted."""


class ExpertTally:
    """`token_share` is the share of the router's choices, so a block's shares add up to 1."""

    def __init__(self) -> None:
        self._routes: dict[Block, list[Tensor]] = defaultdict(list)

    def observe(self, seen: BlockPass) -> None:
        real = seen.real_tokens
        for route in seen.routes:
            choices = route.reshape(-1, route.shape[-1])
            padded = real is not None and real.numel() == len(choices)
            self._routes[seen.block].append(choices[real.flatten()] if padded else choices)  # type: ignore[union-attr]

    def share(self, step: Step, weights: Weights) -> _Share:
        readable = self._routes and not weights.census.storage.opaque
        by_index = weights.gradients() if readable else {}
        gradients = {weights.parameters[index]: gradient for index, gradient in by_index.items()}
        share: _Share = {}
        for block, routes in self._routes.items():
            experts = experts_of(block.module)
            assert experts is not None
            count = expert_count(experts)
            chosen = torch.bincount(torch.cat(routes).flatten(), minlength=count)[:count]
            squares = [
                _squares(gradients[p], first_row(p), count) / step.backward.gradient_scale**2
                for p in experts.parameters()
                if p in gradients and len(p) == count
            ]
            tokens, *parts = to_host(chosen, *squares)
            share[block.name] = tokens, parts
        return share

    def emit(self, step: Step, weights: Weights, shares: list[_Share]) -> None:
        names, numbers, grad_norms, token_shares, absent = [], [], [], [], []
        for name in dict.fromkeys(name for share in shares for name in share):
            ranks = [share[name] for share in shares if name in share]
            tokens = np.sum([own for own, _ in ranks], axis=0)
            names += [name] * len(tokens)
            numbers += list(range(len(tokens)))
            token_shares.append(tokens / tokens.sum())
            if squares := [part for _, parts in ranks for part in parts]:
                grad_norms.append(np.sqrt(np.sum(squares, axis=0)))
            else:
                grad_norms.append(np.full_like(tokens, MISSING))
                absent.append(name)
        if names:
            step.emit(
                EXPERTS.at(
                    step.number,
                    block=names,
                    expert=numbers,
                    grad_norm=np.concatenate(grad_norms),
                    token_share=np.concatenate(token_shares),
                )
            )
        reason = weights.census.storage.opaque or "its experts' own weights are not trained"
        step.gap_in(absent, "experts.grad_norm", reason.rstrip("."))


def _squares(piece: Tensor, first: int, count: int) -> Tensor:
    """For all experts, from the piece of a gradient that begins at expert `first`."""
    squares = piece.new_zeros(count, dtype=torch.float32)
    squares[first : first + len(piece)] = precise(piece)[..., None].flatten(1).norm(dim=1).square()
    return squares
