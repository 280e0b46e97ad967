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
        families=("llama", "gpt2"),
        mixture="mixtral",
        first_seed=0,
        places=((1, 2), (2, 0)),
        pretrained=("distilbert/distilgpt2",),
    ),
    "held-out": Split(
        families=("qwen3", "gpt_neox", "phi3", "gemma2"),
        mixture="qwen3_moe",
        first_seed=100,
        places=((2, 3), (0, 1), (1, 3), (2, 1), (0, 0)),
        pretrained=("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ),
}
