"""Writes frames to a TensorBoard event file."""

import atexit
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from trl_lens.runs import event_file
from trl_lens.runs.codec import Encoder, Start
from trl_lens.schema.frames import Frame, is_missing
from trl_lens.schema.tables import CURVATURE, EVENTS, METRICS, OPTIMIZER, STEPS

# What a killed process can lose, against how many steps share a chunk's overhead.
_SECONDS_BETWEEN_WRITES = 2.0
_MOST_WAITING_FRAMES = 2000

HEADLINES = {
    STEPS.name: ("loss", "grad_norm"),
    OPTIMIZER.name: ("update_ratio", "direction_cosine", "clip_factor"),
    CURVATURE.name: ("top",),
}
"""The figures that also go out as ordinary scalars, by table."""


def headlines(frame: Frame) -> Iterator[tuple[int, dict[str, float]]]:
    """Each step's headline figures in `frame`, by the tag that dashboards show."""
    columns = {column: frame.column(column) for column in HEADLINES.get(frame.table, ())}
    prefix = "lens/curvature_" if frame.table == CURVATURE.name else "lens/"
    for index, step in enumerate(frame.steps.tolist() if columns else ()):
        figures = {prefix + name: float(values[index, 0]) for name, values in columns.items()}
        yield step, {tag: figure for tag, figure in figures.items() if not is_missing(figure)}


class EventSink:
    """Writes a chunk every few seconds to a file of its own in the run's folder."""

    name = "events"

    def __init__(self, folder: Path, start: Start, *, mirror_metrics: bool = False) -> None:
        """`mirror_metrics`: write the trainer's metrics as scalars too, as nobody else does."""
        name = f"events.out.tfevents.{start.time_ns}.{os.getpid()}{event_file.SUFFIX}"
        self._path = folder / event_file.SUBFOLDER / name
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_bytes(event_file.opening_record())
        self._encoder = Encoder(start)
        self._mirror_metrics = mirror_metrics
        self._waiting: list[Frame] = []
        self._written_at = -_SECONDS_BETWEEN_WRITES
        atexit.register(self.flush)

    def write(self, frames: Sequence[Frame]) -> None:
        self._waiting.extend(frames)
        overdue = time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES
        urgent = any(frame.table == EVENTS.name for frame in frames)
        if overdue or urgent or len(self._waiting) >= _MOST_WAITING_FRAMES:
            self.flush()

    def publish(self, step: int) -> None:
        self.flush()

    def close(self) -> None:
        atexit.unregister(self.flush)
        self.flush()

    def flush(self) -> None:
        frames, self._waiting = self._waiting, []
        if not frames:
            return
        last_step = max(int(frame.steps[-1]) for frame in frames)
        records = [event_file.chunk_record(last_step, self._encoder.encode(frames))]
        for frame in frames:
            records += [event_file.scalars_record(*figures) for figures in self._scalars(frame)]
        # Opened for each write: closing is what makes mounted buckets and NFS show the new bytes.
        with self._path.open("ab") as file:
            file.write(b"".join(records))
        self._written_at = time.monotonic()

    def _scalars(self, frame: Frame) -> Iterator[tuple[int, dict[str, float]]]:
        yield from headlines(frame)
        if self._mirror_metrics and frame.table == METRICS.name:
            for step, values in zip(frame.steps.tolist(), frame.values["value"], strict=True):
                yield step, dict(zip(frame.labels["name"], values.tolist(), strict=True))
