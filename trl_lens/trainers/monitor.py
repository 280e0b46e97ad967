"""The Trainer callback."""

import inspect
from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any, Unpack

from transformers import Trainer, TrainerCallback, TrainerState
from transformers.integrations.integration_utils import rewrite_logs

from trl_lens.recorder.outlet import logger
from trl_lens.recorder.recorder import Recorder, open_recorder
from trl_lens.settings import Arguments, SettingError, Settings
from trl_lens.trainers import scale_out
from trl_lens.trainers.checkpoints import CheckpointGuard
from trl_lens.trainers.description import checkpoint_of, setup_of
from trl_lens.trainers.helm import Helm
from trl_lens.trainers.starts import start_frames
from trl_lens.trainers.watch import TrainerWatch


class TrainingMonitor(TrainerCallback):  # type: ignore[misc]
    """Records a transformers or TRL trainer: `Trainer(..., callbacks=[TrainingMonitor()])`.

    Each setting also comes from `TRL_LENS_<NAME>`; an argument wins. A wrong one raises a
    `ValueError` before the first step, and nothing else ever raises.

    Args:
        plot_frequency: Steps between surfaces. By default, as often as `time_budget` allows.
        enable_3d: `False` for no surfaces and no curvature.
        save_path: The run's folder. By default, the Trainer's TensorBoard run.
        sample_every: Steps between the dearer measurements. Step 1 is always sampled.
        time_budget: The share of training time that the lens may take at its own pace.
        snapshot_budget_gib: Host memory for copies of the weights.
        blocks: A pattern such as `transformer.h.{layer}`, if finding the blocks needs help.
        probe_batch: The collated batch on which surfaces are drawn. By default, the first.
        stop_on_critical: End the run at a critical finding, without saving a checkpoint.
        keep_text: Record the text of a batch that caused a spike or a NaN.
        allow_control: Obey `trl-lens control`.
    """

    def __init__(self, **settings: Unpack[Arguments]) -> None:
        self._settings = Settings.of(**settings)
        if not isinstance(self._settings.probe_batch, Mapping | None):
            raise SettingError(
                "probe_batch is not valid: a Trainer needs a collated batch, a dict of tensors, "
                f"and this is a {type(self._settings.probe_batch).__name__}."
            )
        self._trainer: Trainer | None = None
        """A trainer that has begun, until its recorder is opened."""
        self._watch: TrainerWatch | None = None
        self._guard: CheckpointGuard | None = None
        self._helm: Helm | None = None
        self._recorder: Recorder | None = None
        self._closing_probes = True

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._end(RuntimeError("train() was called again"))
        trainer = _calling_trainer(state)
        if trainer is None:
            logger.warning("trl-lens: no Trainer called the monitor. For a plain loop, use Lens.")
        elif self is leading_monitor(trainer):
            try:
                self._guard = CheckpointGuard(trainer)
                self._helm = Helm(scale_out.bare(trainer.optimizer))
                batch = self._settings.probe_batch
                self._watch = TrainerWatch(trainer, batch, self._after_backward, self._end)
                self._trainer = trainer
            except Exception as error:
                logger.warning("trl-lens: could not start (%r). Training goes on.", error)

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if self._watch:
            self._watch.begin_step()
        if recorder := self._opened():
            recorder.before_step()

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._after_backward()

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if (recorder := self._recorder) and self._helm:
            recorder.after_step()
            self._helm.follow(recorder.steering)
            if recorder.steering.wants_stop:
                control.should_save = control.should_training_stop = True
        self._guard_checkpoint(control)

    def on_epoch_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._guard_checkpoint(control)

    def on_log(
        self, args: Any, state: TrainerState, control: Any, logs: Mapping[str, Any], **_: Any
    ) -> None:
        if not (recorder := self._opened()):
            return
        if numbers := {name: float(v) for name, v in logs.items() if isinstance(v, Real)}:
            recorder.log(rewrite_logs(numbers))
        # The last log comes before `load_best_model_at_end` changes the weights.
        if "train_runtime" in logs:
            self._end()

    def on_evaluate(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if self._recorder:
            self._recorder.restart_clock()

    def on_save(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if self._recorder:
            self._recorder.checkpointed(checkpoint_of(args, state))
            self._recorder.restart_clock()

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._end()

    def _opened(self) -> Recorder | None:
        """The recorder opens late, once the other callbacks have chosen a folder and a W&B run."""
        trainer, self._trainer = self._trainer, None
        if trainer is not None:
            self._recorder = open_recorder(partial(setup_of, trainer, self._settings))
            if self._recorder:
                with self._recorder.outlet.containing("resumes"):
                    self._recorder.outlet.write(start_frames(trainer))
        return self._recorder

    def _after_backward(self) -> None:
        loss = self._watch.take_loss() if self._watch else None
        if loss is not None and self._watch and self._recorder:
            self._recorder.after_backward(partial(self._watch.describe, loss))

    def _guard_checkpoint(self, control: Any) -> None:
        if self._guard and self._recorder:
            self._guard.check(control, self._recorder)

    def _end(self, error: BaseException | None = None) -> None:
        if self._helm:
            self._helm.remove()
        watch, recorder, self._helm = self._watch, self._recorder, None
        self._trainer = self._watch = self._guard = self._recorder = None
        if watch:
            watch.remove()
        if recorder:
            recorder.close(error, probes=self._closing_probes)


class NamedMonitor(TrainingMonitor):
    """The monitor that `report_to="trl_lens"` makes. It gives way to one of the user's own."""


def leading_monitor(trainer: Trainer) -> TrainingMonitor | None:
    """The one that records."""
    monitors = [c for c in trainer.callback_handler.callbacks if isinstance(c, TrainingMonitor)]
    return min(monitors, key=lambda monitor: isinstance(monitor, NamedMonitor), default=None)


def _calling_trainer(state: TrainerState) -> Trainer | None:
    """Callbacks are not given their trainer, but it is on the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Trainer) and caller.state is state:
            return caller
        frame = frame.f_back
    return None
