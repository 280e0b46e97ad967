"""What the recorder needs to know of a trainer that has begun."""

import os
import time
import uuid
from pathlib import Path

from transformers import Trainer, TrainerState, TrainingArguments
from transformers.integrations.integration_utils import TensorBoardCallback

from trl_lens.recorder.setup import Setup, default_folder
from trl_lens.runs.codec import Start
from trl_lens.settings import Settings
from trl_lens.trainers import scale_out

_STATE_KEY = "trl_lens"


def setup_of(trainer: Trainer, settings: Settings) -> Setup:
    tensorboard_folder = _tensorboard_folder(trainer)
    folder = settings.save_path or tensorboard_folder or _usual_folder(trainer)
    return Setup(
        model=trainer.model,
        optimizer=scale_out.bare(trainer.optimizer),
        settings=settings,
        folder=folder,
        start=_start(trainer),
        description=_described(trainer),
        warmup_steps=trainer.args.get_warmup_steps(trainer.state.max_steps),
        mirror_metrics=folder != tensorboard_folder,
        can_stop=True,
        checkpoint=checkpoint_of(trainer.args, trainer.state)
        if trainer.state.global_step
        else None,
        **scale_out.wrapping_of(trainer.model_wrapped),
    )


def checkpoint_of(arguments: TrainingArguments, state: TrainerState) -> Path:
    return Path(arguments.output_dir, f"checkpoint-{state.global_step}")


def _tensorboard_folder(trainer: Trainer) -> Path | None:
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, TensorBoardCallback) and callback.tb_writer is not None:
            folder = str(callback.tb_writer.get_logdir())
            return None if "://" in folder else Path(folder).absolute()
    return None


def _usual_folder(trainer: Trainer) -> Path:
    """Where the Trainer's TensorBoard run would be."""
    # transformers 4 has an argument for it.
    chosen = getattr(trainer.args, "logging_dir", "") or os.environ.get("TENSORBOARD_LOGGING_DIR")
    if chosen and "://" not in chosen:
        return Path(chosen).expanduser().absolute()
    return Path(trainer.args.output_dir, default_folder()).absolute()


def _start(trainer: Trainer) -> Start:
    """Continue the checkpoint's run, unless this one writes elsewhere and so is a fork of it.

    The identity is kept as plain JSON. An `ExportableState` would crash the next save after
    resuming from a checkpoint made without the lens.
    """
    state = trainer.state
    output_dir = str(Path(trainer.args.output_dir).resolve())
    saved = state.stateful_callbacks.get(_STATE_KEY, {})
    run_id = saved["run_id"] if saved.get("output_dir") == output_dir else uuid.uuid4().hex
    state.stateful_callbacks[_STATE_KEY] = {"run_id": run_id, "output_dir": output_dir}
    return Start(run_id, time.time_ns(), state.global_step)


def _described(trainer: Trainer) -> dict[str, object]:
    model = trainer.model
    described = {
        "trainer": type(trainer).__name__,
        "model": getattr(model, "name_or_path", "") or type(model).__name__,
        "optimizer": type(scale_out.bare(trainer.optimizer)).__name__,
        # `to_dict` hides tokens.
        **trainer.args.to_dict(),
        "max_steps": trainer.state.max_steps,
    }
    for adapter in getattr(model, "peft_config", {}).values():
        for name in ("peft_type", "r", "lora_alpha", "lora_dropout", "target_modules"):
            value = getattr(adapter, name, None)
            described.setdefault(f"peft.{name}", sorted(value) if isinstance(value, set) else value)
    return described
