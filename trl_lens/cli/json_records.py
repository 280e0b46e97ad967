"""Reads the records of a JSON or JSON Lines file one by one, in bounded memory.

The loader of `datasets` would refuse a NaN or a very large number in any field, and would turn a
text that looks like a date into one.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec

_AT_ONCE, _LONGEST_RECORD = 1 << 20, 1 << 26
# Records stand alone, or in arrays.
_BETWEEN_RECORDS = re.compile(r"[\s\[\],]*")


def json_records(path: Path) -> Iterator[tuple[Any, str]]:
    """Each with where it is, however many lines it takes."""
    decoder, text, position, line, count = json.JSONDecoder(), "", 0, 1, 0
    compression = fsspec.utils.infer_compression(path.name)
    with fsspec.filesystem("file").open(
        path, "rt", compression=compression, encoding="utf-8-sig"
    ) as file:
        is_array = None
        while True:
            start = _BETWEEN_RECORDS.match(text, position).end()  # type: ignore[union-attr]
            is_array = "[" in text[position:start] or is_array
            line, position = line + text.count("\n", position, start), start
            try:
                record, end = decoder.raw_decode(text, start)
            except RecursionError:
                raise ValueError(f"{path}, line {line}, is nested too deeply.") from None
            except json.JSONDecodeError as error:
                if len(text) - start > _LONGEST_RECORD:
                    raise ValueError(
                        f"{path}, line {line}, is longer than {_LONGEST_RECORD >> 20} MiB."
                    ) from None
                is_cut_off = error.pos > len(text) - 16 or "Unterminated" in error.msg
                if is_cut_off and (more := _more(file, path, len(text) - start)):
                    text, position = text[start:] + more, 0
                    continue
                if start == len(text):
                    return
                line += text[start : error.pos].rstrip().count("\n")
                raise ValueError(
                    f"{path}, line {line}, is not JSON ({error.msg}). The file needs one JSON "
                    "object per line, or a name that ends in .csv, .tsv, .txt, .parquet or .arrow."
                ) from None
            count += 1
            yield record, f"{path}, item {count}" if is_array else f"{path}, line {line}"
            line, position = line + text.count("\n", start, end), end


def _more(file: Any, path: Path, held: int) -> str:
    try:
        return str(file.read(max(held, _AT_ONCE)))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8.") from None
