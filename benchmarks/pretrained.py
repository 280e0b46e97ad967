"""Real models and real text for the benchmarks."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import peft
import torch
import transformers
from torch import Tensor, nn

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
NARROW = "Llama-narrow"
"""Its steps are bound by Python, as those of LoRA on a GPU are."""
RANDOM_MODELS = {
    "Llama-1B": transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, vocab_size=49152
    ),
    NARROW: transformers.LlamaConfig(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=32,
        num_attention_heads=4,
        vocab_size=512,
    ),
}
"""Randomly initialised, for timing alone. They use SmolLM2's tokens, modulo their vocabulary."""
METHODS = ("lora", "full")

Batch = dict[str, Tensor]


def load(
    name: str, method: str, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> tuple[nn.Module, torch.optim.Optimizer]:
    """A model, and AdamW at a usual learning rate for the method."""
    transformers.set_seed(0)
    if name in RANDOM_MODELS:
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(RANDOM_MODELS[name], dtype=dtype)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=dtype)
    model.to(device).config.use_cache = False
    if method == "lora":
        adapter = peft.LoraConfig(
            task_type="CAUSAL_LM",
            fan_in_fan_out=name == "distilgpt2",
            target_modules="all-linear" if name == NARROW else None,
        )
        model = peft.get_peft_model(model, adapter)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rate = 1e-3 if method == "lora" else 5e-5
    return model.train(), torch.optim.AdamW(trainable, lr=rate, fused=trainable[0].is_cuda)


def batches(name: str, data: Path, rows: int, length: int) -> Iterator[Batch]:
    """The `prompt` and `completion` of each line of `data`, packed, over and over."""
    lines = map(json.loads, data.read_text(encoding="utf-8").splitlines())
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS.get(name, MODELS["SmolLM2-135M"]))
    texts = [line["prompt"] + line["completion"] + tokenizer.eos_token for line in lines]
    tokens = torch.tensor([token for ids in tokenizer(texts).input_ids for token in ids])
    if name in RANDOM_MODELS:
        tokens %= RANDOM_MODELS[name].vocab_size
    whole = tokens[: len(tokens) // (rows * length) * rows * length].view(-1, rows, length)
    return itertools.cycle({"input_ids": ids, "labels": ids} for ids in whole)


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    loss: Tensor = model(**batch).loss
    return loss
