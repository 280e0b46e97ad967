"""Holds a step's micro-batches until the step is over, in case it has to be explained."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from trl_lens.probes.incidents.identity import tensors_of
from trl_lens.probes.probe import MicroBatch, Objective, Replay
from trl_lens.trainers.batches import copied
from trl_lens.trainers.replay import bookkeeping_aside
from trl_lens.trainers.targets import count_end_tokens, count_pairs, end_tokens_of

_PAIRED_TRAINERS = {"DPOTrainer", "RewardTrainer"}

PREFERENCE_FIGURES = {
    "rewards/chosen": "chosen_reward",
    "rewards/margins": "margin",
    "logps/chosen": "chosen_logp",
}


@dataclass(frozen=True)
class _Call:
    """One call of `compute_loss`."""

    inputs: Mapping[str, Any]
    keywords: Mapping[str, Any]
    loss: Tensor


class MicroBatches:
    """It keeps references, not copies: the Trainer fetches a step's batches together anyway."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._ends = end_tokens_of(trainer.model, trainer.processing_class)
        self._paired = any(kind.__name__ in _PAIRED_TRAINERS for kind in type(trainer).__mro__)
        self._calls: list[_Call] = []
        self._holding = False

    def begin_step(self) -> None:
        self._calls, self._holding = [], True

    def end_backward(self) -> None:
        """Later calls are replays or evaluations."""
        self._holding = False

    def hold(self, compute_loss: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        inputs = arguments[1] if len(arguments) > 1 else None
        if not (self._holding and isinstance(inputs, Mapping)):
            return compute_loss(*arguments, **keywords)
        inputs = dict(inputs)
        loss = compute_loss(*arguments, **keywords)
        if isinstance(loss, Tensor):
            self._calls.append(_Call(inputs, keywords, loss.detach()))
        return loss

    def counts(self) -> dict[str, Any]:
        """For the `supervision` table, still on the device."""
        counts: dict[str, Any] = Counter()
        for call in self._calls:
            counts.update(count_end_tokens(call.inputs, self._ends))
            counts.update(count_pairs(call.inputs) if self._paired else {})
        return counts

    def preferences(self) -> dict[str, float]:
        """For the `preferences` table, from the lists that the trainer averages for its log."""
        lists = getattr(self._trainer, "_metrics", {}).get("train", {}) if self._calls else {}
        return {
            column: fmean(lists[name][-len(self._calls) :])
            for name, column in PREFERENCE_FIGURES.items()
            if lists.get(name)
        }

    def described(
        self, step_loss: Tensor, replay_of: Callable[[Mapping[str, Any]], Replay | str]
    ) -> list[MicroBatch]:
        batches = []
        for call in self._calls:
            alone = replay_of(call.inputs)
            as_trained = alone if isinstance(alone, str) else partial(self._again, call, step_loss)
            text_of = partial(self._text, call.inputs)
            batches.append(
                MicroBatch(call.inputs, alone, as_trained, self._trainer.state.epoch, text_of)
            )
        return batches

    @contextmanager
    def _again(self, call: _Call, step_loss: Tensor) -> Iterator[Objective]:
        trainer = self._trainer
        # Whatever `training_step` divided the loss by.
        share = step_loss / torch.stack([each.loss.mean() for each in self._calls]).sum()
        share = share.nan_to_num(nan=1.0, posinf=1.0, neginf=1.0)

        def loss() -> Tensor:
            with trainer.compute_loss_context_manager():
                own: Tensor = trainer.compute_loss(
                    trainer.model, copied(call.inputs), **call.keywords
                )
            return share * own

        with bookkeeping_aside(trainer):
            yield Objective(loss)

    def _text(self, inputs: Mapping[str, Any], rows: list[int]) -> str:
        parts = [tensor for tensor in tensors_of(inputs) if not tensor.is_floating_point()]
        if not parts or not hasattr(self._trainer.processing_class, "batch_decode"):
            return ""
        ids = torch.cat([part.reshape(len(part), -1) for part in parts], dim=1).clamp(min=0)
        decode = self._trainer.processing_class.batch_decode
        return "\n".join(decode(ids[rows] if rows else ids, skip_special_tokens=True))
