"""Thresholds are set on the `tuning` split. Figures are reported on `held-out`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    families: tuple[str, ...]
    mixture: str
    first_seed: int
    places: tuple[tuple[int, int], ...]
    """The blocks and heads that faults are put into."""
    pretrained: tuple[str, ...]


SPLITS = {
    "tuning": Split(
        families=("llama", "gpt2", "qwen3", "gpt_neox", "phi3", "gemma2"),
        mixture="mixtral",
        first_seed=0,
        places=((1, 2), (2, 0)),
        pretrained=("distilbert/distilgpt2",),
    ),
    "held-out": Split(
        families=("qwen2", "gemma", "stablelm", "starcoder2"),
        mixture="qwen3_moe",
        first_seed=200,
        places=((0, 3), (1, 1), (2, 2), (1, 0), (0, 2)),
        pretrained=("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ),
}
