"""Imports that need an optional dependency."""

import importlib
from types import ModuleType


class MissingExtraError(ImportError):
    """A feature was used without the extra that it needs."""


def require(module: str, *, extra: str, by: str) -> ModuleType:
    """Import `module`, or say which extra the feature `by` needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{by} needs {error.name}, which comes with the '{extra}' extra: "
            f"install trl-lens[{extra}]."
        ) from error
