"""Sees what a callback cannot: the batch, the loss and the gradients before clipping."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from trl_lens.probes.probe import Backward, Replay
from trl_lens.trainers import scale_out
from trl_lens.trainers.batches import copied, count_tokens, shifts_labels
from trl_lens.trainers.micro_batches import MicroBatches
from trl_lens.trainers.patches import patched
from trl_lens.trainers.policies import PolicyFigures, has_signal, is_policy_trainer
from trl_lens.trainers.replay import replay
from trl_lens.trainers.zero import engine_in


class TrainerWatch:
    """Wraps a few methods on one trainer's instance, until `remove`."""

    def __init__(
        self,
        trainer: Trainer,
        probe_batch: Mapping[str, Any] | None,
        on_gradients: Callable[[], None],
        on_end: Callable[[BaseException | None], None],
    ) -> None:
        self._trainer = trainer
        self._probe_batch = None if probe_batch is None else trainer._prepare_input(probe_batch)
        self._follows_rollouts = probe_batch is None and is_policy_trainer(trainer)
        self._on_gradients, self._on_end = on_gradients, on_end
        self._shifted = shifts_labels(trainer.model)
        self._policy = PolicyFigures(trainer)
        self._held = MicroBatches(trainer)
        self._in_training_step = False
        self._batch: Mapping[str, Any] | None = None
        self._losses: list[Tensor] = []
        self._tokens: list[dict[str, Tensor]] = []
        self._engine = engine_in(trainer.model_wrapped)
        self._patches = ExitStack()
        for target, name in _parts_of_an_epoch(trainer):
            self._wrap(target, name, self._passing_errors_on)
        self._wrap(trainer, "_load_best_model", self._ending_first)
        self._wrap(trainer, "training_step", self._training_step)
        self._wrap(trainer, "compute_loss", self._compute_loss)
        self._wrap(trainer, "compute_loss", self._held.hold)
        # The Trainer's own method for subclasses that clip their own way, and Accelerate's
        # because the Trainer calls it even with clipping off.
        self._wrap(trainer, "_clip_grad_norm", self._clip)
        self._wrap(trainer.accelerator, "clip_grad_norm_", self._clip)
        # DeepSpeed clips and steps by itself, inside `training_step`.
        if engine := self._engine:
            self._wrap(engine, "backward", self._engine_backward)
            self._wrap(engine, "step", self._engine_step)

    def remove(self) -> None:
        self._patches.close()

    def begin_step(self) -> None:
        self._batch, self._losses, self._tokens = None, [], []
        self._policy.begin_step()
        self._held.begin_step()

    def take_loss(self) -> Tensor | None:
        """This rank's loss in the step, the first time that it is asked for."""
        losses, self._losses = self._losses, []
        self._held.end_backward()
        if not losses:
            return None
        # `training_step` has divided each by the number of micro-batches, where that is due.
        return torch.stack(losses).float().sum()

    def describe(self, loss: Tensor) -> Backward:
        trainer = self._trainer
        # Surfaces share the first batch, so that they compare. A rollout goes stale instead.
        if self._probe_batch is None or (self._follows_rollouts and has_signal(self._batch)):
            self._probe_batch = self._batch
        tokens: dict[str, Any] = Counter()
        for counts in (*self._tokens, self._held.counts()):
            tokens.update(counts)
        scales = scale_out.scales(trainer.model_wrapped, trainer.optimizer)
        return Backward(
            loss=loss,
            replay=self._replay_of(self._batch),
            probe_replay=self._replay_of(self._probe_batch),
            tokens=tokens,
            policy=self._policy.of_step(),
            loss_scale=scales.loss,
            gradient_scale=scales.gradients,
            micro_batches=self._held.described(loss, self._replay_of),
            preferences=self._held.preferences(),
        )

    def _replay_of(self, batch: Mapping[str, Any] | None) -> Replay | str:
        if batch is None or self._batch is None:
            name = type(self._trainer).__name__
            return f"{name} does not get its loss from compute_loss, so there is none to replay."
        return functools.partial(replay, self._trainer, batch)

    def _wrap(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        if original := getattr(target, name, None):
            wrapped = functools.wraps(original)(functools.partial(wrapper, original))
            self._patches.enter_context(patched(target, **{name: wrapped}))

    def _passing_errors_on(
        self, original: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> Any:
        """No callback hears of an exception, so this is where the lens does."""
        try:
            return original(*arguments, **keywords)
        except BaseException as error:
            self._on_end(error)
            raise

    def _ending_first(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Older releases replace the last weights before any callback hears of the end."""
        self._on_end(None)
        return original(*arguments, **keywords)

    def _training_step(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._in_training_step = True
        try:
            loss = original(*arguments, **keywords)
        finally:
            self._in_training_step = False
        if not self._engine:
            self._losses.append(torch.as_tensor(loss).detach().mean())
        return loss

    def _engine_backward(self, original: Callable[..., Any], loss: Tensor, **keywords: Any) -> Any:
        self._losses.append(loss.detach().mean())
        return original(loss, **keywords)

    def _engine_step(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._engine.is_gradient_accumulation_boundary():
            self._on_gradients()
        return original(*arguments, **keywords)

    def _compute_loss(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        inputs = arguments[1] if len(arguments) > 1 else keywords.get("inputs")
        if self._in_training_step and isinstance(inputs, Mapping):
            with suppress(Exception):  # An odd batch is not replayed or counted.
                self._batch = self._batch or copied(inputs)
                self._tokens.append(count_tokens(inputs, shifted=self._shifted))
        return original(*arguments, **keywords)

    def _clip(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not self._in_training_step:
            self._on_gradients()
        return original(*arguments, **keywords)


def _parts_of_an_epoch(trainer: Trainer) -> list[tuple[object, str]]:
    """Where an error can come from. Older releases have no one method around it all."""
    if hasattr(trainer, "_run_epoch"):
        return [(trainer, "_run_epoch")]
    own = ("get_batch_samples", "training_step", "_maybe_log_save_evaluate")
    return [(trainer.callback_handler, "call_event"), *((trainer, name) for name in own)]
