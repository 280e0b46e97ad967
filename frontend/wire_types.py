"""Prints src/data/wire.ts, the frontend's types for the messages in trl_lens/views/wire.py."""

import dataclasses
import json
import types
import typing
from enum import Enum
from typing import Any, Literal, get_args, get_origin, get_type_hints

from trl_lens.views import wire

_PLAIN = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "null"}


def typescript() -> str:
    messages = [
        value
        for value in vars(wire).values()
        if isinstance(value, type) and value.__module__ == wire.__name__
    ]
    header = "// Generated: python frontend/wire_types.py > frontend/src/data/wire.ts\n"
    return "\n".join([header, *map(_declaration, messages)])


def _declaration(message: type) -> str:
    if issubclass(message, Enum):
        values = " | ".join(json.dumps(member.value) for member in message)
        return f"export type {message.__name__} = {values};\n"
    hints = get_type_hints(message)
    required = hints if dataclasses.is_dataclass(message) else vars(message)["__required_keys__"]
    fields = (f"  {n}{'?' * (n not in required)}: {_type(hint)};\n" for n, hint in hints.items())
    return f"export interface {message.__name__} {{\n{''.join(fields)}}}\n"


def _type(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return " | ".join(map(json.dumps, arguments))
    if origin in (types.UnionType, typing.Union):
        return " | ".join(map(_type, arguments))
    if origin is list:
        item = _type(arguments[0])
        return f"({item})[]" if "|" in item else f"{item}[]"
    if origin is dict:
        return f"Record<string, {_type(arguments[1])}>"
    return "unknown" if hint is Any else _PLAIN.get(hint) or hint.__name__


if __name__ == "__main__":
    print(typescript(), end="")
