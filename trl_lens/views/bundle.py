"""The built frontend."""

from importlib.resources import files


def read_bundle() -> bytes:
    """An ES module that exports `render`."""
    return (files("trl_lens") / "static" / "lens.js").read_bytes()
