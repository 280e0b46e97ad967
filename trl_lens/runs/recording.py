"""One run's frames, joined across its starts."""

from collections import defaultdict
from collections.abc import Iterable

from trl_lens.runs.codec import Start
from trl_lens.schema.frames import Frame, merged
from trl_lens.schema.table import Table

# Neighbouring frames are joined up to this many rows in all. Few frames make a query quick; small
# ones make it cheap to add the newest steps.
_ROWS_IN_A_FRAME = 1 << 20


class Recording:
    """What was recorded under one run's identity. Frames can be added while it is in use."""

    def __init__(self) -> None:
        self.name = ""
        self.folders: dict[Start, str] = {}
        """The folder that each start wrote to, relative to the log directory."""
        self.version = 0
        """Grows whenever frames are added, so that it can key a cache."""
        self.written_at = 0.0
        """When the newest chunk was written, in seconds since 1970."""
        self._settled: dict[tuple[Start, str], list[Frame]] = defaultdict(list)
        self._new: dict[tuple[Start, str], list[Frame]] = defaultdict(list)

    @property
    def starts(self) -> list[Start]:
        return sorted(self.folders, key=lambda start: start.time_ns)

    def add(self, start: Start, frames: Iterable[Frame], folder: str = ".") -> None:
        self.folders.setdefault(start, folder)
        for frame in frames:
            self._new[start, frame.table].append(frame)
        self.version += 1

    def frames(
        self, table: Table, first: int | None = None, last: int | None = None
    ) -> list[Frame]:
        """A table's frames from step `first` to `last`, both included, in the order recorded.

        A step that a later start did again appears once, as the later start did it.
        """
        found: list[Frame] = []
        for start in reversed(self.starts):
            kept = (frame.between(first, last) for frame in self._of_start(start, table))
            found[:0] = [frame for frame in kept if len(frame.steps)]
            last = start.resumed_from if last is None else min(last, start.resumed_from)
        return found

    def _of_start(self, start: Start, table: Table) -> list[Frame]:
        settled = self._settled[start, table.name]
        if new := self._new.pop((start, table.name), None):
            batch = [settled.pop()] if settled else []
            rows = sum(frame.rows * len(frame.steps) for frame in batch)
            for frame in new:
                if rows >= _ROWS_IN_A_FRAME:
                    settled.extend(merged(batch))
                    batch, rows = [], 0
                batch.append(frame)
                rows += frame.rows * len(frame.steps)
            settled.extend(merged(batch))
        return settled
