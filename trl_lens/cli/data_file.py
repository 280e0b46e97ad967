"""Reads the examples that the commands take as `--data`."""

import glob
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from trl_lens.cli.json_records import json_records
from trl_lens.extras import require

Example = dict[str, Any]

# TRL's standard formats. The first that an example has all the fields of is its format.
_FORMATS = (("chosen", "rejected"), ("prompt", "completion"), ("messages",), ("text",))
_LOADERS: dict[str, tuple[str, dict[str, Any]]] = {
    ".csv": ("csv", {"keep_default_na": False}),
    ".tsv": ("csv", {"keep_default_na": False, "sep": "\t"}),
    ".txt": ("text", {"encoding": "utf-8-sig"}),
    ".parquet": ("parquet", {}),
    ".arrow": ("arrow", {}),
}
MAX_EXAMPLES, _MAX_CHARACTERS = 50_000, 1 << 26


def records_in(path: Path) -> Iterator[tuple[Any, str]]:
    """Each with where it is. They are read as they are asked for."""
    if not path.exists():
        raise ValueError(f"There is no file {path}.")
    if not path.is_dir() and (path.suffix.lower() not in _LOADERS or _begins_as_json(path)):
        yield from json_records(path)
        return
    datasets = require("datasets", extra="train", by=f"Reading {path.name}")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report each use of a loader.
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        for number, record in enumerate(_dataset(datasets, path)):
            if any(cell != "" for cell in record.values()):  # Spreadsheets save their empty rows.
                yield record, f"{path}, row {number}"
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8.") from None
    except (ValueError, OSError, KeyError, RuntimeError) as error:
        raise ValueError(f"{path} cannot be read: {str(error).strip()}") from None


def read_examples(path: Path, most: int = MAX_EXAMPLES) -> list[Example]:
    """The first examples, up to 64 MiB of them, with only the fields that count."""
    examples: list[Example] = []
    fields: tuple[str, ...] = ()
    size = 0
    for record, place in islice(records_in(path), most):
        fields = fields or _format_of(record, place)
        has_prompt = isinstance(record, dict) and record.get("prompt") is not None
        own = ("prompt", *fields) if has_prompt and "chosen" in fields else fields
        examples.append(_checked(record, own, place))
        if (size := size + len(str(examples[-1]))) > _MAX_CHARACTERS:
            break
    if not examples:
        raise ValueError(f"{path} has no examples.")
    # A pair without a prompt has it in both of its sides.
    if prompts := [example["prompt"] for example in examples if "prompt" in example]:
        return [{"prompt": prompts[0][:0]} | example for example in examples]
    return examples


def _begins_as_json(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n[").startswith(b'{"')


def _dataset(datasets: Any, path: Path) -> Any:
    if path.is_dir():
        saved = datasets.load_from_disk(path)
        return saved["train"] if isinstance(saved, datasets.DatasetDict) else saved
    loader, options = _LOADERS[path.suffix.lower()]
    options = options | {"data_files": glob.escape(str(path)), "split": "train", "streaming": True}
    if loader == "csv":  # Or an answer such as 007 would become a number.
        first_rows = datasets.load_dataset(loader, chunksize=1, **options)
        names: Iterable[str] = next(iter(first_rows), {})
        options["features"] = datasets.Features(dict.fromkeys(names, datasets.Value("string")))
    return datasets.load_dataset(loader, **options)


def _format_of(example: Any, place: str) -> tuple[str, ...]:
    for fields in _FORMATS:
        if isinstance(example, dict) and all(field in example for field in fields):
            return fields
    has = f"the fields {list(example)}" if isinstance(example, dict) else "no fields"
    wanted = ", ".join(f"({', '.join(fields)})" for fields in _FORMATS)
    is_unsplit = any(separator in has for separator in (";", "\\t"))
    hint = " Separate a .csv file's columns by commas, and a .tsv file's by tabs." * is_unsplit
    raise ValueError(f"{place}, has {has[:200]}. It needs one of these sets: {wanted}.{hint}")


def _checked(example: Any, fields: tuple[str, ...], place: str) -> Example:
    for field in fields:
        if not isinstance(example, dict) or example.get(field) is None:
            raise ValueError(f"{place}, has no {field}. Every example needs one.")
        if not isinstance(example[field], str | list):
            raise ValueError(f"{place}: {field} must be text or a list of messages.")
    return {field: example[field] for field in fields}
