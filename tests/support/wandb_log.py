"""Reads back an offline W&B run. The SDK has no reader for its own log."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

import wandb
from wandb.proto.wandb_internal_pb2 import Record

_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32 * 1024
_PIECE = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


@dataclass
class WandbLog:
    files: Path
    run: object = None
    rows: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    alerts: list = field(default_factory=list)
    axes: dict = field(default_factory=dict)

    def last(self, key):
        return next(row[key] for row in reversed(self.rows) if key in row)

    def media(self, key):
        text = (self.files / self.last(key)["path"]).read_text()
        return (
            text if self.last(key)["_type"] == "html-file" else json.loads(text, parse_constant=_no)
        )

    def figures(self):
        keys = {
            key
            for row in self.rows
            for key, value in row.items()
            if isinstance(value, dict) and value.get("_type") == "plotly-file"
        }
        return {key: self.media(key) for key in sorted(keys)}


def read_wandb(folder):
    wandb.teardown()  # An older client's service may still be writing.
    (path,) = Path(folder).glob("**/*.wandb")
    log = WandbLog(path.parent / "files")
    for record in _records(path.read_bytes()):
        if record.HasField("history"):
            log.rows.append(_nested(record.history.item))
        elif record.HasField("run"):
            log.run = record.run
        elif record.HasField("summary"):
            log.summary |= _nested(record.summary.update)
        elif record.HasField("alert"):
            log.alerts.append(record.alert)
        elif record.HasField("metric"):
            log.axes[record.metric.glob_name or record.metric.name] = record.metric.step_metric
    return log


def _no(constant):
    raise ValueError(f"{constant} is not JSON")


def _nested(items):
    row = {}
    for item in items:
        *parents, key = item.nested_key or [item.key]
        place = row
        for parent in parents:
            place = place.setdefault(parent, {})
        place[key] = json.loads(item.value_json)
    return row


def _records(data):
    """LevelDB's log: a record is cut into pieces, so that none crosses the end of a block."""
    position, pieces = _FILE_HEADER_BYTES, b""
    while position + _PIECE.size <= len(data):
        if (left := -position % _BLOCK_BYTES) < _PIECE.size:
            position += left
        _, length, kind = _PIECE.unpack_from(data, position)
        position += _PIECE.size + length
        pieces += data[position - length : position]
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(pieces)
            pieces = b""
