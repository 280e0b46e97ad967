"""A policy hacks a reward, the lens names the function, and its fix cures the run.

    python examples/reward_hacking.py && tensorboard --logdir runs

The task is to finish a review on a good note. A second reward, for detail, grows with each word.
"""

import argparse
from typing import Any

import datasets
import torch
import transformers
import trl

import trl_lens

GOOD = {"good", "great", "very", "nice", "fun", "beautiful", "excellent", "amazing", "wonderful"}
THINGS = ("film", "book", "meal", "hotel", "concert", "trip", "course", "game")


def praise(completions: list[str], **_: Any) -> list[float]:
    return [float(not GOOD.isdisjoint(text.strip(".").split()[:3])) for text in completions]


def detail(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(len(ids)) for ids in completion_ids]


def train(name: str, weights: list[float], model_name: str, steps: int) -> None:
    transformers.set_seed(0)
    # A completion is one sentence.
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, eos_token=".")
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name)
    model.get_input_embeddings().requires_grad_(False)
    prompts = [{"prompt": f"I thought that the {thing} was"} for thing in THINGS] * steps
    config = trl.GRPOConfig(
        f"runs/{name}",
        reward_weights=weights,
        max_steps=steps,
        learning_rate=5e-5,
        lr_scheduler_type="constant",
        max_completion_length=20,
        save_strategy="no",
        report_to="none",
        bf16=False,
        use_cpu=not torch.accelerator.is_available(),
    )
    trainer = trl.GRPOTrainer(
        model,
        [praise, detail],
        config,
        datasets.Dataset.from_list(prompts),
        processing_class=tokenizer,
        callbacks=[trl_lens.TrainingMonitor(enable_3d=False, keep_text=True)],
    )
    trainer.train()
    (run,) = trl_lens.read(f"runs/{name}").values()
    late = run.table("rewards", slice(steps * 2 // 3, None)).groupby("reward")["mean"].mean()
    print(f"{name}: {late['praise']:.0%} praise, {late['detail']:.0f} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    train("hacked", [1, 1], arguments.model, arguments.steps)
    # The finding says: "Stop detail from rewarding length: cap it, or lower its weight".
    train("cured", [1, 0], arguments.model, arguments.steps)
