"""Compare three optimisers, then three learning rates, as paths on a shared loss surface.

    python examples/optimizers.py && tensorboard --logdir runs

The runs train without the lens. `trl-lens surface` draws them afterwards from their checkpoints.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer

COMPARISONS = {
    "optimizers": [("sgd", 0.3), ("rmsprop", 1e-3), ("adamw_torch", 3e-3)],
    "rates": [("adamw_torch", 1e-3), ("adamw_torch", 3e-3), ("adamw_torch", 1e-2)],
}
CHECKPOINTS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()

    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    examples = [{"text": text[:120]} for text in dict.fromkeys(paragraphs) if len(text) > 300]
    data = Path("runs/held_out.jsonl")
    data.parent.mkdir(exist_ok=True)
    data.write_text("\n".join(map(json.dumps, examples[:4])), encoding="utf-8")

    for comparison, runs in COMPARISONS.items():
        for optimizer, rate in runs:
            set_seed(0)  # The adapter's random start must be the same too.
            settings = SFTConfig(
                f"runs/{comparison}/{optimizer}-{rate:g}",
                optim=optimizer,
                learning_rate=rate,
                max_steps=arguments.steps,
                save_steps=max(arguments.steps // CHECKPOINTS, 1),
                save_only_model=True,
                report_to="none",
                per_device_train_batch_size=4,
                bf16=False,
            )
            SFTTrainer(
                arguments.model,
                settings,
                train_dataset=Dataset.from_list(examples[4:]),
                peft_config=LoraConfig(task_type="CAUSAL_LM"),
            ).train()
        command = ["surface", f"runs/{comparison}", "--data", str(data)]
        subprocess.run([sys.executable, "-m", "trl_lens", *command], check=True)


if __name__ == "__main__":
    main()
