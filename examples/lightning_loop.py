"""The lens as a Lightning callback, with gradient accumulation and a resume.

    python examples/lightning_loop.py && tensorboard --logdir runs

It trains half of the steps, saves a checkpoint, and continues from it. The lens shows one run.
"""

import argparse
from functools import partial
from typing import Any

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import trl_lens

CHECKPOINT = "runs/lightning/last.ckpt"


class LensCallback(lightning.Callback):  # type: ignore[misc]
    """It needs a module with a `loss_of(batch)` that logs nothing."""

    def __init__(self, **settings: Any) -> None:
        self.settings = settings
        self.loss: Tensor | None = None

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        first_step = trainer.global_step + 1
        self.lens = trl_lens.Lens(
            module, trainer.optimizers, first_step=first_step, **self.settings
        )

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self.replay = partial(module.loss_of, batch)

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        self.loss = loss  # Lightning has divided it by accumulate_grad_batches.

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self.lens.after_backward(self.loss, replay=self.replay)  # Clipping comes after this.
        self.loss = None

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self.loss is None:
            self.lens.after_step()
        else:
            self.lens.after_backward(self.loss, replay=self.replay, accumulating=True)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.lens.__exit__(None, None, None)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        if hasattr(self, "lens"):
            self.lens.__exit__(type(exception), exception, None)


class LanguageModel(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def loss_of(self, tokens: Tensor) -> Tensor:
        loss: Tensor = self.model(input_ids=tokens, labels=tokens).loss
        return loss

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.loss_of(tokens)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    tokenizer, half = AutoTokenizer.from_pretrained(arguments.model), arguments.steps // 2
    text = " ".join(f"{n} + 7 is {n + 7}." for n in torch.randint(900, (40 * half,)).tolist())
    rows = torch.tensor(tokenizer(text, verbose=False).input_ids)[: 4 * half * 32].view(-1, 32)
    loader = DataLoader[Tensor](list(rows), batch_size=2)  # type: ignore[arg-type]
    for epochs, checkpoint in ((1, None), (2, CHECKPOINT)):
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=1.0,
            callbacks=[LensCallback(save_path="runs/lightning")],
            logger=False,
            enable_checkpointing=False,
        )
        trainer.fit(LanguageModel(arguments.model), loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(CHECKPOINT)


if __name__ == "__main__":
    main()
