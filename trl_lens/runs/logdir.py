"""A folder of event files, read a little at a time."""

import os
import posixpath
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import fsspec
import numpy as np

from trl_lens.runs import event_file
from trl_lens.runs.codec import Decoder, Start, UnreadableChunkError
from trl_lens.runs.recording import Recording
from trl_lens.schema.frames import Frame
from trl_lens.schema.tables import NOT_MEASURED, SCALARS


@dataclass
class _File:
    position: int = 0
    decoder: Decoder = field(default_factory=Decoder)
    start: Start | None = None
    step: int = 0
    notes: set[str] = field(default_factory=set)
    cut_off_at: int | None = None

    def is_outdated(self, size: int) -> bool:
        """Whether it was deleted or replaced, or has gone on after it seemed to be cut off."""
        return size < self.position or self.cut_off_at not in (None, size)


def filesystem_of(path: str | os.PathLike[str]) -> tuple[fsspec.AbstractFileSystem, str]:
    """Only a URL is parsed, since fsspec gives `a::b` and `data:a` meanings of its own."""
    if "://" in (text := os.fspath(path)):
        return fsspec.url_to_fs(text)  # type: ignore[no-any-return]
    local = os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111
    return fsspec.filesystem("file"), Path(local).as_posix()


class Logdir:
    """The runs under a folder. Each `refresh` reads only what was written since the last."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._filesystem, self._root = filesystem_of(path)
        self._files: dict[str, _File] = {}
        self._recordings: dict[str, Recording] = defaultdict(Recording)
        self.notes: list[str] = []
        """What could not be read, in files that belong to no known run."""

    def exists(self) -> bool:
        return bool(self._filesystem.isdir(self._root))

    def refresh(self) -> dict[str, Recording]:
        """Read what is new, and return the runs by name."""
        sizes = self._event_files()
        if any(file.is_outdated(sizes.get(path, -1)) for path, file in self._files.items()):
            # What came from that file cannot be told from the rest.
            self._files.clear()
            self._recordings.clear()
            self.notes.clear()
        # The lens's files come first: they say which runs the ordinary scalars belong to.
        for path in sorted(sizes, key=lambda path: (not _is_lens_file(path), path)):
            file = self._files.setdefault(path, _File())
            if sizes[path] > file.position:
                try:
                    read = self._read_chunks if _is_lens_file(path) else self._read_scalars
                    read(path, file, sizes[path])
                except OSError as error:
                    self._note(path, file, f"it could not be read ({error})")
        return self._named()

    def _event_files(self) -> dict[str, int]:
        sizes, folders = {}, [self._root]
        seen = set()
        self._filesystem.invalidate_cache()
        while folders:
            try:
                entries = self._filesystem.ls(folders.pop(), detail=True)
            except OSError:
                continue
            for entry in entries:
                path = entry["name"]
                if "tfevents" in posixpath.basename(path) and entry["type"] != "directory":
                    sizes[path] = entry["size"]
                # Like TensorBoard, follow links to folders, but each folder once.
                elif entry["type"] == "directory" and (real := os.path.realpath(path)) not in seen:
                    seen.add(real)
                    folders.append(path)
        return sizes

    def _read_chunks(self, path: str, file: _File, size: int) -> None:
        folder = self._relative(posixpath.dirname(posixpath.dirname(path)))
        with self._filesystem.open(path, "rb") as stream:
            stream.seek(file.position)
            for event in event_file.read_events(stream, size, lambda n: self._note(path, file, n)):
                for chunk in event_file.chunks_in(event):
                    try:
                        file.start, frames = file.decoder.decode(chunk)
                    except UnreadableChunkError as error:
                        self._note(path, file, str(error))
                    else:
                        file.step = event.step
                        run = self._recordings[file.start.run_id]
                        run.add(file.start, frames, folder)
                        run.written_at = max(run.written_at, event.wall_time)
                file.position = stream.tell()
            file.position = stream.tell()
        if file.position < size == self._filesystem.size(path):
            file.cut_off_at = size
            self._note(path, file, "the last record is cut off")

    def _read_scalars(self, path: str, file: _File, size: int) -> None:
        """Add scalars that somebody else wrote to a run's folder to its `scalars`."""
        folder = self._relative(posixpath.dirname(path))
        starts = sorted(
            (
                s
                for run in self._recordings.values()
                for s in run.folders
                if run.folders[s] == folder
            ),
            key=lambda start: start.time_ns,
        )
        if not starts:
            return
        series: dict[tuple[Start, str], dict[int, float]] = defaultdict(dict)
        with self._filesystem.open(path, "rb") as stream:
            stream.seek(file.position)
            for event in event_file.read_events(stream, size, lambda n: self._note(path, file, n)):
                earlier = [start for start in starts if start.time_ns <= event.wall_time * 1e9]
                if earlier:
                    for tag, number in event_file.scalars_in(event):
                        series[earlier[-1], tag][event.step] = number
                file.position = stream.tell()
        for (start, tag), numbers in series.items():
            steps = sorted(numbers)
            values = {"value": np.array([[numbers[step]] for step in steps])}
            frame = Frame(SCALARS.name, np.array(steps), 1, {"name": (tag,)}, values)
            self._recordings[start.run_id].add(start, [frame])

    def _note(self, path: str, file: _File, note: str) -> None:
        if note in file.notes:
            return
        file.notes.add(note)
        reason = f"In {self._relative(path)}, {note}."
        if file.start is None:
            self.notes.append(reason)
        else:
            gap = NOT_MEASURED.at(file.step, what="events", reason=reason)
            self._recordings[file.start.run_id].add(file.start, [gap])

    def _relative(self, path: str) -> str:
        relative = posixpath.relpath(path, self._root)
        return "." if relative == ".." else relative

    def _named(self) -> dict[str, Recording]:
        """Name each run after its first folder. Of several in one, the older are numbered."""
        by_folder: dict[str, list[Recording]] = defaultdict(list)
        for run in sorted(self._recordings.values(), key=lambda run: run.starts[0].time_ns):
            by_folder[run.folders[run.starts[0]]].append(run)
        for folder, runs in by_folder.items():
            for number, run in enumerate(runs, start=1):
                run.name = folder if run is runs[-1] else f"{folder} ({number})"
        return {run.name: run for run in sorted(self._recordings.values(), key=lambda r: r.name)}


def _is_lens_file(path: str) -> bool:
    return path.endswith(event_file.SUFFIX)
