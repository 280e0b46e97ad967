"""Copies batches, and counts their tokens."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trl_lens.anatomy.padding import IGNORED_LABEL


def copied(batch: Any) -> Any:
    """A copy that `compute_loss` may change: it pops labels, and adds keys."""
    if isinstance(batch, Tensor):
        return batch.detach().clone()
    if isinstance(batch, Mapping):
        return type(batch)({key: copied(value) for key, value in batch.items()})  # type: ignore[call-arg]
    return [copied(item) for item in batch] if isinstance(batch, list) else batch


def count_tokens(batch: object, *, shifted: bool) -> dict[str, Tensor]:
    """The real and the supervised tokens, where the batch's keys tell them.

    `shifted`: the model predicts each label from the tokens before it, so the first is not used.
    """
    if not isinstance(batch, Mapping):
        return {}
    given = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
    counts = {}
    if "prompt_mask" in given and "completion_mask" in given:
        counts["tokens"] = given["prompt_mask"].sum() + given["completion_mask"].sum()
    elif "input_ids" in given:
        ids, mask = given["input_ids"], given.get("attention_mask")
        plain = mask is not None and mask.shape == ids.shape
        counts["tokens"] = mask.count_nonzero() if plain else ids.new_full((), ids.numel())  # type: ignore[union-attr]
    if "shift_labels" in given:
        counts["supervised_tokens"] = given["shift_labels"].ne(IGNORED_LABEL).sum()
    elif (
        "labels" in given and given["labels"].ndim == 2 and not given["labels"].is_floating_point()
    ):
        counts["supervised_tokens"] = given["labels"][:, int(shifted) :].ne(IGNORED_LABEL).sum()
    elif "completion_mask" in given:
        counts["supervised_tokens"] = (given["completion_mask"] * given.get("tool_mask", 1)).sum()
    return counts


def weight_of(batch: Mapping[str, Any], model: Any) -> float:
    """How much a batch counts in a mean over ranks: by its tokens if its loss is their mean."""
    labels = {key: batch[key] for key in ("labels", "shift_labels") if key in batch}
    return float(count_tokens(labels, shifted=shifts_labels(model)).get("supervised_tokens", 1))


def shifts_labels(model: Any) -> bool:
    """Whether `model` is, or wraps, a causal language model."""
    return any(
        module.can_generate() and not module.config.is_encoder_decoder
        for module in model.modules()
        if hasattr(type(module), "can_generate")
    )
