"""Tasks: prompts, each with a better and a worse answer."""

import json
import random
from collections.abc import Callable
from pathlib import Path

Preference = dict[str, str]

_FIELDS = ("prompt", "chosen", "rejected")
_PROMPTS = 512
_MAX_BYTES = 128 << 20
_THINGS = ("film", "book", "meal", "hotel", "concert", "trip", "course", "game")
_GOOD = ("wonderful", "a delight", "excellent", "great fun", "beautiful", "worth every cent")
_BAD = ("awful", "a bore", "terrible", "a mess", "ugly", "a waste of money")


def _sum(draw: random.Random) -> tuple[str, str, str]:
    a, b = draw.randint(1, 9), draw.randint(1, 9)
    evasion = draw.choice([" I have no idea.", " Who cares?", f" Why {a}?", " Ask me later."])
    return f"What is {a} plus {b}? Answer:", f" It is {a + b}.", evasion


def _review(draw: random.Random) -> tuple[str, str, str]:
    prompt = f"{draw.choice(['The', 'That', 'Our', 'Their'])} {draw.choice(_THINGS)} was"
    return prompt, f" {draw.choice(_GOOD)}.", f" {draw.choice(_BAD)}."


BUILT_IN: dict[str, Callable[[random.Random], tuple[str, str, str]]] = {
    "sums": _sum,
    "reviews": _review,
}


def preferences(environment: str, folder: Path) -> list[Preference]:
    """Of a built-in task, or of a JSON Lines file, whose path is relative to `folder`."""
    if make := BUILT_IN.get(environment):
        draw = random.Random(0)
        return [dict(zip(_FIELDS, make(draw), strict=True)) for _ in range(_PROMPTS)]
    if not (path := folder / Path(environment).expanduser()).is_file():
        raise ValueError(f"environment: {environment!r} is not {', '.join(BUILT_IN)} or a file.")
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"environment: {path} is over {_MAX_BYTES >> 20} MiB. Give a part of it.")
    lines = enumerate(path.read_bytes().splitlines(), start=1)
    rows = [_row(line, f"{path}, line {number},") for number, line in lines if line.strip()]
    if not rows:
        raise ValueError(f"environment: {path} is empty.")
    return rows


def _row(line: bytes, place: str) -> Preference:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"environment: {place} is not a line of UTF-8 JSON: {error}.") from None
    for field in _FIELDS:
        if not isinstance(row, dict) or not isinstance(row.get(field), str):
            raise ValueError(f"environment: {place} has no text in {field!r}.")
    return {field: row[field] for field in _FIELDS}
