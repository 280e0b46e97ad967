"""Recognises attention among the operations of a block, fused or written out."""

import math
from typing import Any

import torch
from torch import Tensor

from trl_lens.anatomy.hooks import Arguments, Hooks, Keywords
from trl_lens.anatomy.taps import AttentionCall, Gradient, precise

_PRODUCTS = frozenset({"matmul", "__matmul__", "einsum"})


class AttentionWatch:
    """Collects a block's attention calls."""

    def __init__(self, hooks: Hooks) -> None:
        self.calls: list[AttentionCall] = []
        self._hooks = hooks
        self._logits: Tensor | None = None
        self._shifted: tuple[Tensor, Tensor] | None = None

    def is_output(self, name: str, arguments: Arguments, keywords: Keywords, result: Any) -> bool:
        """Look at one operation, and say whether its result is the output of attention heads."""
        if not isinstance(result, Tensor) or result.ndim != 4:
            return False
        if name == "scaled_dot_product_attention":
            self.calls.append(_fused(Gradient.of(result, self._hooks), *arguments, **keywords))
            return True
        if name == "sub" and getattr(arguments[1], "shape", ())[-1:] == (1,):
            # Some models subtract each row's largest logit, which hides it.
            self._shifted = (result, arguments[0])
        elif name == "softmax":
            logits = arguments[0] if arguments else keywords["input"]
            shifted, unshifted = self._shifted or (None, logits)
            self._logits = (unshifted if shifted is logits else logits).detach()
        elif name in _PRODUCTS and self._logits is not None:
            logits, self._logits = self._logits, None
            if result.shape[:3] == logits.shape[:3]:
                batch, heads, queries, keys = logits.shape
                call = AttentionCall(
                    (batch, heads, queries, keys),
                    result.shape[-1],
                    lambda positions: precise(logits[:, :, positions]),
                    Gradient.of(result, self._hooks),
                )
                self.calls.append(call)
                return True
        return False


def _fused(
    context: Gradient,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> AttentionCall:
    """Takes the arguments of `scaled_dot_product_attention`, which returns no weights."""
    batch, heads, queries, width = query.shape
    keys = key.shape[-2]

    def logits(positions: slice) -> Tensor:
        rows = precise(query[:, :, positions]) * (width**-0.5 if scale is None else scale)
        # The query heads that share a key head are multiplied with it in one go.
        grouped = rows.reshape(batch, key.shape[1], -1, width) @ precise(key).mT
        scores = grouped.view(batch, heads, -1, keys)
        if is_causal:
            places = torch.arange(max(queries, keys), device=key.device)
            scores.masked_fill_(places[:keys] > places[:queries][positions, None], -math.inf)
        if attn_mask is None:
            return scores
        mask = attn_mask.expand(*attn_mask.shape[:-2], queries, keys)[..., positions, :]
        return scores.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask

    shape = batch, heads, queries, keys
    return AttentionCall(shape, value.shape[-1], logits, context)
