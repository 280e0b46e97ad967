"""Reads the examples that `demo` and `surface` take as `--data`."""

import json
from pathlib import Path
from typing import Any

Example = dict[str, Any]

# TRL's standard formats. The first that an example has all the fields of is its format.
_FORMATS = (
    ("prompt", "chosen", "rejected"),
    ("chosen", "rejected"),
    ("prompt", "completion"),
    ("messages",),
    ("text",),
)
_MOST_BYTES = 1 << 30


def read_examples(path: Path) -> list[Example]:
    """The examples of a JSON Lines file, or of a JSON array, with only the fields that count."""
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is larger than 1 GiB. A few hundred examples are enough.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8.") from None
    found = _values(text, path)
    if not found:
        raise ValueError(f"{path} has no examples.")
    fields = _format_of(*found[0])
    return [_checked(example, fields, place) for example, place in found]


def _values(text: str, path: Path) -> list[tuple[Any, str]]:
    """Each example, however many lines it takes, and where it is."""
    decoder, found = json.JSONDecoder(), []
    position, line = 0, 1
    while (start := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {error.lineno}, is not JSON ({error.msg}). "
                "The file needs one JSON object a line."
            ) from None
        if isinstance(value, list):
            found += [(item, f"{path}, item {number}") for number, item in enumerate(value, 1)]
        else:
            found.append((value, f"{path}, line {line}"))
        line += text.count("\n", start, position)
    return found


def _format_of(example: Any, place: str) -> tuple[str, ...]:
    for fields in _FORMATS:
        if isinstance(example, dict) and all(field in example for field in fields):
            return fields
    has = f"the fields {', '.join(example)}" if isinstance(example, dict) else "no fields"
    wanted = ", ".join(f"({', '.join(fields)})" for fields in _FORMATS)
    raise ValueError(f"{place}, has {has}. It needs one of these sets: {wanted}.")


def _checked(example: Any, fields: tuple[str, ...], place: str) -> Example:
    for field in fields:
        if not isinstance(example, dict) or example.get(field) is None:
            raise ValueError(f"{place}, has no {field}. Every example needs one.")
        if not isinstance(example[field], str | list):
            raise ValueError(f"{place}: {field} must be text or a list of messages.")
    return {field: example[field] for field in fields}
