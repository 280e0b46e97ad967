"""The pipeline's settings, from a JSON file."""

import difflib
import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

_MAX_BYTES = 1 << 20


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


class Config(BaseModel, frozen=True, str_strip_whitespace=True, str_min_length=1):
    policy_model: str
    reward_model: str
    environment: str
    """The task: one of `environments.BUILT_IN`, or a file of preferences."""
    batch_size: Annotated[int, Field(ge=2, multiple_of=2), BeforeValidator(_not_a_flag)]
    """For each process. GRPO compares completions of one prompt, so it must be even."""
    learning_rate: Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
    max_steps: Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
    """Of each stage."""


def read_config(path: Path) -> Config:
    """Raises an `OSError`, or a `ValueError` that says what is wrong with the contents."""
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError("It is over 1 MiB, which is no file of settings.")
    try:
        given = json.loads(path.read_bytes(), object_pairs_hook=_checked_keys)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"It is not JSON: {error}.") from None
    if not isinstance(given, dict):
        raise ValueError(f"It must be one object, with {', '.join(Config.model_fields)}.")
    try:
        return Config(**given)
    except ValidationError as error:
        problems = (f"{problem['loc'][0]}: {problem['msg']}." for problem in error.errors())
        raise ValueError(" ".join(problems)) from None


def _checked_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    for key in keys:
        if key not in Config.model_fields:
            (nearest,) = difflib.get_close_matches(key, Config.model_fields, n=1, cutoff=0)
            raise ValueError(f"There is no setting {key!r}. The nearest is {nearest!r}.")
        if keys.count(key) > 1:
            raise ValueError(f"{key} is set twice.")
    return dict(pairs)
