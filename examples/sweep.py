"""Sweep the learning rate, the batch size and the optimiser of a LoRA fine-tune.

    python examples/sweep.py && tensorboard --logdir runs

Start it again to continue after a kill, or several times at once to share the work.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import trl_lens

SAMPLING_CONFIG = {
    "learning_rate": [1e-5, 1e-1],
    "batch_size": [2, 4, 8],
    "optimizer": ["adam", "adamw"],
}
# The Trainer has no plain Adam, but that is its AdamW without weight decay.
OPTIMIZERS = {"adam": {"weight_decay": 0.0}, "adamw": {"weight_decay": 0.1}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()

    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    texts = [text[:120] for text in dict.fromkeys(paragraphs) if len(text) > 300]
    data = Dataset.from_dict({"text": texts}).train_test_split(test_size=32, seed=0)

    def build_trainer(params: dict[str, Any]) -> SFTTrainer:
        settings = SFTConfig(
            "output/search",
            learning_rate=params["learning_rate"],
            per_device_train_batch_size=params["batch_size"],
            **OPTIMIZERS[params["optimizer"]],
            max_steps=arguments.steps,
            save_strategy="no",
            report_to="none",
            bf16=False,
        )
        return SFTTrainer(
            arguments.model,
            settings,
            train_dataset=data["train"],
            eval_dataset=data["test"],
            peft_config=LoraConfig(task_type="CAUSAL_LM"),
            # Optional: a trial has the lens anyway. Surfaces would double a trial this short.
            callbacks=[trl_lens.TrainingMonitor(enable_3d=False)],
        )

    result = trl_lens.sweep(
        build_trainer, SAMPLING_CONFIG, trials=arguments.trials, logdir="runs/search", seed=0
    )
    print(result.best_params)


if __name__ == "__main__":
    main()
