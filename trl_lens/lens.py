"""The lens in a plain PyTorch or Accelerate loop."""

import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from types import TracebackType
from typing import Self, Unpack

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trl_lens.probes.probe import Backward, Loss, MicroBatch, Objective, Replay
from trl_lens.ranks.shards import local
from trl_lens.recorder.recorder import Recorder, open_recorder
from trl_lens.recorder.setup import Setup, default_folder
from trl_lens.runs.codec import Start
from trl_lens.settings import Arguments, Settings
from trl_lens.trainers import scale_out
from trl_lens.trainers.batches import count_tokens, shifts_labels
from trl_lens.trainers.helm import Helm
from trl_lens.trainers.targets import count_end_tokens, end_tokens_of

Losses = Tensor | Mapping[str, Tensor]
"""A loss, or its terms by name."""


class Lens:
    """Records a training loop of your own. It takes the settings of `TrainingMonitor`.

    ```python
    with Lens(model, optimizer, save_path="runs/mine") as lens:
        for batch in loader:
            loss = loss_of(batch)
            loss.backward()
            lens.after_backward(loss, replay=partial(loss_of, batch))
            optimizer.step()
            optimizer.zero_grad()
            lens.after_step()
    ```

    In a job of several processes, every rank makes one.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, **settings: Unpack[Arguments]
    ) -> None:
        self._settings = Settings.of(**settings)
        self._model, self._optimizer = model, optimizer
        self._shifted = shifts_labels(model)
        self._ends = end_tokens_of(model)
        self._awaits_step = False
        self._recorder: Recorder | None = open_recorder(self._setup)
        self._helm = Helm(scale_out.bare(optimizer))
        if self._recorder:
            self._recorder.before_step()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._helm.remove()
        recorder, self._recorder = self._recorder, None
        if recorder:
            recorder.close(error)

    def after_backward(
        self, loss: Losses | float | None, replay: Callable[[], Losses] | None = None
    ) -> None:
        """Call once a step, when the gradients are complete and before they are clipped.

        Args:
            loss: The step's loss, or its terms by name. `None` on a pipeline stage without one.
            replay: Computes a loss again, from the model's present weights. Surfaces, curvature
                and the rate probe need it. If it returns terms by name, their gradients are
                recorded too. The last argument of a `functools.partial` is taken to be the batch.
        """
        if self._recorder is None:
            return
        if self._awaits_step:
            reason = "after_backward was called twice without after_step: each counts as a step."
            self._recorder.outlet.warn("steps", reason)
            self.after_step()
        self._awaits_step = True
        self._recorder.after_backward(partial(self._describe, loss, replay))

    def after_step(self) -> None:
        """Call once a step, after the optimiser's.

        With `stop_on_critical`, this raises a `RuntimeError` at a critical finding.
        """
        self._awaits_step = False
        if (recorder := self._recorder) is None:
            return
        recorder.after_step()
        recorder.before_step()
        self._helm.follow(recorder.steering)
        if recorder.settings.stop_on_critical and (reason := recorder.reason_to_stop()):
            raise RuntimeError(f"trl-lens: stop_on_critical ends the run. {reason}")

    def _setup(self) -> Setup:
        model, optimizer = self._model, scale_out.bare(self._optimizer)
        return Setup(
            model=model,
            optimizer=optimizer,
            settings=self._settings,
            folder=self._settings.save_path or default_folder().absolute(),
            start=Start(uuid.uuid4().hex, time.time_ns()),
            description={
                "model": getattr(model, "name_or_path", "") or type(model).__name__,
                "optimizer": type(optimizer).__name__,
                **getattr(optimizer, "defaults", {}),
            },
            **scale_out.wrapping_of(model),
        )

    def _describe(
        self, loss: Losses | float | None, replay: Callable[[], Losses] | None
    ) -> Backward:
        arguments = replay.args if isinstance(replay, partial) else ()
        probe_replay = _as_replay(replay)
        if (probe_batch := self._settings.probe_batch) is not None:
            probe_replay = "To use probe_batch, pass replay=functools.partial(loss_of, batch)."
            if isinstance(replay, partial) and arguments:
                swapped = partial(replay.func, *arguments[:-1], probe_batch, **replay.keywords)
                probe_replay = _as_replay(swapped)
        scales = scale_out.scales(self._model, self._optimizer)
        batch, again = arguments[-1] if arguments else None, _as_replay(replay)
        return Backward(
            loss=torch.empty(0) if loss is None else local(_total(loss).detach()),
            replay=again,
            probe_replay=probe_replay,
            tokens=count_tokens(batch, shifted=self._shifted) | count_end_tokens(batch, self._ends),
            loss_scale=scales.loss,
            gradient_scale=scales.gradients,
            micro_batches=[MicroBatch(batch, again, again)],
        )


def _total(losses: Losses | float) -> Tensor:
    if isinstance(losses, Mapping):
        return torch.as_tensor(sum(losses.values()))
    return torch.as_tensor(losses)


def _as_replay(compute: Callable[[], Losses] | None) -> Replay | str:
    if compute is None:
        return "There is no loss to replay: pass replay= to after_backward."

    def term(name: str) -> Loss:
        return lambda: compute()[name]  # type: ignore[index]

    def terms() -> dict[str, Loss]:
        losses = compute()
        return {name: term(name) for name in losses} if isinstance(losses, Mapping) else {}

    return lambda: nullcontext(Objective(lambda: _total(compute()), terms))
