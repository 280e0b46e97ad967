"""Questions and answers to train on, and a vocabulary for them."""

import json
import random
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from tokenizers import pre_tokenizers

VOCABULARY = 160
PAD, END = 0, 1

_NAMES = ("ann", "bo", "cy", "dee", "eli", "fay", "gus", "hal", "ida", "jo", "kim", "lev")
_THINGS = ("apples", "books", "coins", "eggs", "figs", "hats", "keys", "maps", "pens", "shells")
_WORDS_KEPT, _LETTERS_KEPT = 14, 12


@dataclass(frozen=True)
class Problem:
    prompt: str
    chosen: str
    rejected: str


@cache
def problems(source: Path | None) -> list[Problem]:
    """Generated sums; or, cut short, the `prompt`, `chosen` and `rejected` of a JSON Lines file."""
    if source is None:
        generator = random.Random(0)
        return [_sum(generator) for _ in range(1024)]
    rows = map(json.loads, source.read_text(encoding="utf-8").splitlines())
    return [
        Problem(
            _joined(row["prompt"].split()[-_WORDS_KEPT:]),
            *(" " + _joined(row[key].split()[:_WORDS_KEPT]) for key in ("chosen", "rejected")),
        )
        for row in rows
    ]


def _joined(words: list[str]) -> str:
    """A model's answer may have hundreds of digits in one word, and that is a bad batch."""
    return " ".join(word[:_LETTERS_KEPT] for word in words)


def _sum(generator: random.Random) -> Problem:
    name, other = generator.sample(_NAMES, 2)
    things, wrong_things = generator.sample(_THINGS, 2)
    a, b = generator.randint(1, 40), generator.randint(1, 9)
    verb, sign, total = generator.choice([("gets", "+", a + b), ("loses", "-", abs(a - b))])
    return Problem(
        f"{name} has {a} {things} and {verb} {b} . how many ?",
        f" {a} {sign} {b} = {total} so {name} has {total} {things} .",
        f" {other} thinks it is {generator.randint(1, 49)} {wrong_things} .",
    )


def word_tokenizer(source: Path | None) -> Any:
    """A token for each digit and each common word."""
    splitter = pre_tokenizers.Sequence(
        [pre_tokenizers.Whitespace(), pre_tokenizers.Digits(individual_digits=True)]
    )
    text = " ".join(f"{p.prompt}{p.chosen}{p.rejected}" for p in problems(source))
    counts = Counter(word for word, _ in splitter.pre_tokenize_str(text))
    words = ["<pad>", "<end>", "<unk>", *(word for word, _ in counts.most_common(VOCABULARY - 3))]
    words += [f"<{number}>" for number in range(len(words), VOCABULARY)]
    numbered = {word: number for number, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbered, unk_token="<unk>"))
    core.pre_tokenizer = splitter
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<end>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
    )
