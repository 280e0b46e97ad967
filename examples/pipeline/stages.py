"""The three stages. Each trains a LoRA adapter, and hands the merged model to the next."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as tf
import trl
from accelerate import PartialState
from datasets import Dataset
from peft import LoraConfig

from examples.pipeline.config import Config
from examples.pipeline.environments import Preference

_CHECKPOINTS = 4
_SAVED = "saved"
_ON_CPU = not torch.accelerator.is_available()


@dataclass(frozen=True)
class Pipeline:
    config: Config
    rows: list[Preference]
    output: Path

    def run(self) -> None:
        processes = PartialState(cpu=_ON_CPU)
        stages: dict[str, Callable[[str], Any]] = {
            "sft": self._sft,
            "reward": self._reward,
            "grpo": self._grpo,
        }
        for stage, build in stages.items():
            if (result := self.output / stage / "model").exists():
                processes.print(f"{stage} is done already.")
                continue
            tf.set_seed(0)
            trainer = build(stage)
            trainer.add_callback(_MarkSaved())
            trainer.train(resume_from_checkpoint=_last_checkpoint(self.output / stage))
            if processes.is_main_process:
                draft = result.with_suffix(".unfinished")
                trainer.model.merge_and_unload().save_pretrained(draft)
                trainer.processing_class.save_pretrained(draft)
                draft.rename(result)
            processes.wait_for_everyone()
        processes.print(f"The policy is in {self.output / 'grpo' / 'model'}.")

    def _sft(self, stage: str) -> Any:
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in self.rows]
        return trl.SFTTrainer(
            self.config.policy_model,
            trl.SFTConfig(**self._arguments(stage)),
            train_dataset=Dataset.from_list(rows),
            peft_config=_adapter("CAUSAL_LM"),
        )

    def _reward(self, stage: str) -> Any:
        return trl.RewardTrainer(
            self.config.reward_model,
            trl.RewardConfig(**self._arguments(stage)),
            train_dataset=Dataset.from_list(self.rows),
            peft_config=_adapter("SEQ_CLS"),
        )

    def _grpo(self, stage: str) -> Any:
        arguments = self._arguments(stage) | {"learning_rate": self.config.learning_rate / 5}
        group = 2 if self.config.batch_size % 4 else 4
        return trl.GRPOTrainer(
            str(self.output / "sft" / "model"),
            reward_funcs=str(self.output / "reward" / "model"),
            args=trl.GRPOConfig(**arguments, num_generations=group, max_completion_length=12),
            train_dataset=Dataset.from_list([{"prompt": row["prompt"]} for row in self.rows]),
            peft_config=_adapter("CAUSAL_LM"),
        )

    def _arguments(self, stage: str) -> dict[str, Any]:
        return {
            "output_dir": str(self.output / stage),
            "per_device_train_batch_size": self.config.batch_size,
            "learning_rate": self.config.learning_rate,
            "max_steps": self.config.max_steps,
            "save_steps": max(self.config.max_steps // _CHECKPOINTS, 1),
            "save_total_limit": 2,
            "use_cpu": _ON_CPU,
            "bf16": False,
            "activation_checkpointing": False,
            "report_to": ["trl_lens"],
        }


def _adapter(task: str) -> Any:
    return LoraConfig(task_type=task, target_modules="all-linear")


class _MarkSaved(tf.TrainerCallback):  # type: ignore[misc]
    """A kill in the middle of a save leaves a checkpoint that cannot be loaded."""

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        PartialState().wait_for_everyone()
        if args.should_save:
            Path(args.output_dir, f"checkpoint-{state.global_step}", _SAVED).touch()


def _last_checkpoint(folder: Path) -> str | None:
    whole = [str(mark.parent) for mark in folder.glob(f"checkpoint-*/{_SAVED}")]
    return max(whole, key=lambda path: int(path.rpartition("-")[2]), default=None)
