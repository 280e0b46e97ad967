"""Diagnoses a run afterwards, by passing its records to the doctor as training did."""

import heapq
import time
from collections.abc import Iterator
from itertools import groupby

from trl_lens.diagnosis import saved_state
from trl_lens.diagnosis.diagnosis import Diagnosis
from trl_lens.diagnosis.doctor import Doctor
from trl_lens.diagnosis.finding import Finding
from trl_lens.diagnosis.history import READ_TABLES
from trl_lens.runs.progress import Progress
from trl_lens.runs.recording import Recording
from trl_lens.runs.run_state import state_of
from trl_lens.schema import tables
from trl_lens.schema.frames import Frame

# Within a step: what names the parameters, then the rate, which sets the clock for the rest.
_FIRST = (tables.PARAMETERS, tables.STEPS)
# The newest steps of a live run may still get records, such as an evaluation.
_UNSETTLED_STEPS = 10


def review(
    recording: Recording,
    *,
    until: int | None = None,
    now: float | None = None,
    progress: Progress = lambda share: None,
) -> Diagnosis:
    """`until` judges the run as it stood after that step. `now` is in seconds since 1970."""
    if until is not None or recording.is_plain or not recording.written_at:
        return next(filter(None, review_in_steps(recording, until)))
    doctor, state = _caught_up(recording, progress), state_of(recording, now)
    doctor.history.silent_seconds = (now or time.time()) - recording.written_at
    doctor.history.killed_because = state.reason if state.kind == "killed" else ""
    doctor.examine(closing=True)
    return doctor.diagnosis()


def review_in_steps(recording: Recording, until: int | None = None) -> Iterator[Diagnosis | None]:
    """Yields `None` after each step and then the diagnosis, for a caller that must not block."""
    doctor = Doctor()
    for _ in _steps_into(doctor, recording, None, until):
        doctor.examine()
        yield None
    doctor.examine(closing=True)
    yield doctor.diagnosis()


def _caught_up(recording: Recording, progress: Progress) -> Doctor:
    doctor, seen = saved_state.load(recording.starts)
    last = recording.last_step(tables.STEPS) or 0
    if seen is not None and seen > last:  # This is an older copy of the run.
        doctor, seen = Doctor(), None
    for step in _steps_into(doctor, recording, None if seen is None else seen + 1, None):
        doctor.examine()
        progress((step - (seen or 0)) / max(last - (seen or 0), 1))
        if step == last - _UNSETTLED_STEPS:
            saved_state.save(doctor, recording.starts, step)
    return doctor


def recall(recording: Recording, until: int) -> Doctor:
    """The doctor as it was after step `until`, for a run that goes on from there."""
    doctor = Doctor()
    for _ in _steps_into(doctor, recording, None, until):
        doctor.history.fresh.clear()
    for frame in recording.frames(tables.FINDINGS, last=until):
        finding = Finding.in_frame(frame)
        doctor.findings[finding.rule] = finding
    return doctor


def _steps_into(
    doctor: Doctor, recording: Recording, first: int | None, last: int | None
) -> Iterator[int]:
    """Add a step to the doctor's history each time."""
    ordered = [*_FIRST, *(table for table in READ_TABLES if table not in _FIRST)]
    records = heapq.merge(
        *(_records(recording.stream(t, first, last)) for t in ordered), key=lambda r: r[0]
    )
    for step, of_step in groupby(records, key=lambda record: record[0]):
        for _, frame, index in of_step:
            doctor.history.add(frame, index)
        yield step


def _records(frames: Iterator[Frame]) -> Iterator[tuple[int, Frame, int]]:
    for frame in frames:
        for index, step in enumerate(frame.steps.tolist()):
            yield step, frame, index
