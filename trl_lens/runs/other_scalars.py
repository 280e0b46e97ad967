"""Scalars that somebody else wrote to a run's folder. They are read when they are asked for."""

from collections import defaultdict
from collections.abc import Sequence

from trl_lens.runs.codec import Start
from trl_lens.runs.plain_tables import scalar_frame
from trl_lens.runs.scalar_file import ScalarFile
from trl_lens.runs.segment import OpenSegment, Segment, Span
from trl_lens.schema.tables import SCALARS


class OtherScalars:
    """One event file. A scalar belongs to the folder's last launch before it was logged."""

    def __init__(self, file: ScalarFile) -> None:
        self.file = file
        self._segments: dict[Start, _Scalars] = {}

    def segments(self, starts: Sequence[Start]) -> list[Segment]:
        for start in starts:
            self._segments.setdefault(start, _Scalars(start, self))
        return [self._segments[start] for start in starts]

    def catch_up(self) -> None:
        series: dict[tuple[Start, str], dict[int, float]] = defaultdict(dict)
        for scalar in self.file.read_new():
            if earlier := [s for s in self._segments if s.time_ns <= scalar.time * 1e9]:
                newest = max(earlier, key=lambda start: start.time_ns)
                series[newest, scalar.tag][scalar.step] = scalar.value
        for (start, tag), numbers in series.items():
            self._segments[start].add([scalar_frame(tag, numbers)])


class _Scalars(OpenSegment):
    def __init__(self, start: Start, file: OtherScalars) -> None:
        super().__init__(start)
        self._file = file

    def span_of(self, table: str) -> Span | None:
        if table == SCALARS.name:
            self._file.catch_up()
        return super().span_of(table)
