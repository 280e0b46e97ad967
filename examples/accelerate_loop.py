"""The lens in an Accelerate loop, with gradient accumulation and a resume.

accelerate launch examples/accelerate_loop.py --stop-at 10
accelerate launch examples/accelerate_loop.py   # Resumes from step 11, in the same run.
"""

import argparse
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

import trl_lens

FOLDER, MICRO_BATCHES, ROWS, LENGTH = Path("runs/accelerate"), 2, 2, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stop-at", type=int, help="Save a checkpoint after this step, and end.")
    arguments = parser.parse_args()

    set_seed(0)
    accelerator = Accelerator(gradient_accumulation_steps=MICRO_BATCHES)
    count = arguments.steps * MICRO_BATCHES * ROWS * accelerator.num_processes
    text = " ".join(f"{n} + 7 is {n + 7}." for n in torch.randint(900, (10 * count,)).tolist())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    rows = torch.utils.data.TensorDataset(torch.tensor(tokens[: count * LENGTH]).view(-1, LENGTH))
    model = AutoModelForCausalLM.from_pretrained(arguments.model).train()
    model, optimizer, loader = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), lr=5e-5),
        torch.utils.data.DataLoader(rows, batch_size=ROWS),
    )

    saved = {int(path.name.rpartition("-")[2]): path for path in FOLDER.glob("checkpoint-*")}
    if done := max(saved, default=0):
        accelerator.load_state(saved[done])
    last = arguments.stop_at or arguments.steps
    batches = accelerator.skip_first_batches(loader, done * MICRO_BATCHES)

    def loss_of(batch: Tensor) -> Tensor:
        loss: Tensor = model(input_ids=batch, labels=batch).loss
        return loss

    with trl_lens.Lens(model, optimizer, save_path=FOLDER, first_step=done + 1) as lens:
        for (batch,) in islice(batches, (last - done) * MICRO_BATCHES):
            with accelerator.accumulate(model):
                accelerator.backward(loss := loss_of(batch))  # It divides by MICRO_BATCHES.
                lens.after_backward(
                    loss / MICRO_BATCHES,
                    replay=partial(loss_of, batch),
                    accumulating=not accelerator.sync_gradients,
                )
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            lens.after_step()  # Between a step's micro-batches it does nothing.
    accelerator.save_state(FOLDER / f"checkpoint-{last}")


if __name__ == "__main__":
    main()
