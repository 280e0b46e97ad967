"""Counts what a batch asks the model to learn: end tokens, and pairs that differ."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def end_tokens_of(model: nn.Module, tokenizer: Any = None) -> set[int]:
    """The tokens at which `model` stops generating. There are none if it does not generate."""
    modules: list[Any] = [m for m in model.modules() if hasattr(type(m), "can_generate")]
    sources = [getattr(m, "generation_config", None) for m in modules if m.can_generate()]
    tokens: set[int] = set()
    for source in [*sources, getattr(tokenizer, "tokenizer", tokenizer)] if sources else ():
        ids = getattr(source, "eos_token_id", None)
        tokens.update([ids] if isinstance(ids, int) else ids or ())
    return tokens


def count_end_tokens(batch: object, ends: Collection[int]) -> dict[str, Tensor]:
    if not ends or not isinstance(batch, Mapping):
        return {}
    ids, labels = batch.get("input_ids"), batch.get("shift_labels", batch.get("labels"))
    if not all(isinstance(tensor, Tensor) and tensor.ndim == 2 for tensor in (ids, labels)):
        return {}

    def count(tokens: Any) -> Tensor:
        # Not the first position: some vocabularies begin a text with the token that ends one.
        return torch.stack([tokens[:, 1:] == end for end in ends]).sum()

    return {"end_tokens": count(ids), "supervised_end_tokens": count(labels)}


def count_pairs(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """For a batch of the chosen rows followed by the rejected ones."""
    ids = batch.get("input_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2 or len(ids) % 2:
        return {}
    chosen, rejected = ids.chunk(2)
    identical = (chosen == rejected).all(dim=1)
    return {"pairs": torch.ones_like(identical).sum(), "identical_pairs": identical.sum()}
