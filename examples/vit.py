"""Fine-tune a pretrained ViT to count discs, with the lens on by name.

python examples/vit.py && tensorboard --logdir runs
"""

import argparse

import torch
from transformers import AutoModelForImageClassification, Trainer, TrainingArguments, set_seed

MAX_DISCS = 3


def picture(discs: int, size: int) -> torch.Tensor:
    """Coloured discs on black, with values from -1 to 1 as ViT expects."""
    pixels = torch.full((3, size, size), -1.0)
    rows, columns = torch.meshgrid(*[torch.linspace(0, 1, size)] * 2, indexing="ij")
    for row, column in 0.15 + 0.7 * torch.rand(discs, 2):
        pixels[:, torch.hypot(rows - row, columns - column) < 0.1] = torch.rand(3, 1)
    return pixels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    set_seed(0)
    model = AutoModelForImageClassification.from_pretrained(
        arguments.model, num_labels=MAX_DISCS, ignore_mismatched_sizes=True
    )
    size = model.config.image_size
    data = [
        {"pixel_values": picture(label + 1, size), "labels": label}
        for label in list(range(MAX_DISCS)) * 32
    ]
    settings = TrainingArguments(
        "runs/vit",
        max_steps=arguments.steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=5,
        save_strategy="no",
        report_to=["tensorboard", "trl_lens"],
    )
    Trainer(model, settings, train_dataset=data).train()


if __name__ == "__main__":
    main()
