"""Each expert's gradient and its share of the tokens."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from trl_lens.anatomy.anatomy import Anatomy, Block
from trl_lens.anatomy.experts import expert_count, experts_of
from trl_lens.anatomy.taps import BlockPass, precise
from trl_lens.numerics.tensors import to_host
from trl_lens.probes.probe import Step
from trl_lens.schema.frames import MISSING
from trl_lens.schema.tables import EXPERTS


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

    def emit(self, step: Step, anatomy: Anatomy) -> None:
        names, numbers, grad_norms, shares, frozen = [], [], [], [], []
        for block, routes in self._routes.items():
            experts = experts_of(block.module)
            assert experts is not None
            count = expert_count(experts)
            chosen = torch.bincount(torch.cat(routes).flatten(), minlength=count)[:count]
            gradients = [p.grad for p in experts.parameters() if p.grad is not None]
            each = [precise(g).reshape(count, -1).norm(dim=1) for g in gradients if len(g) == count]
            tokens, *parts = to_host(chosen, *each)
            names += [block.name] * count
            numbers += list(range(count))
            shares.append(tokens / tokens.sum())
            if parts:
                grad_norms.append(np.linalg.norm(parts, axis=0) / step.backward.gradient_scale)
            else:
                grad_norms.append(np.full_like(tokens, MISSING))
                frozen.append(block.name)
        if names:
            step.emit(
                EXPERTS.at(
                    step.number,
                    block=names,
                    expert=numbers,
                    grad_norm=np.concatenate(grad_norms),
                    token_share=np.concatenate(shares),
                )
            )
        step.gap_in(frozen, "experts.grad_norm", "its experts' own weights are not trained")
