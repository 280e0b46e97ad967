"""A run whose records stopped before it finished.

The run ended in an error, or it has not finished and has written nothing for 30 minutes and for 20
of its slowest steps. Only `trl-lens diagnose` can tell. Start it again from its checkpoint.
"""

from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.history import History
from trl_lens.runs.run_state import longest_silence
from trl_lens.schema.tables import EVENTS, MACHINE


def judge(history: History) -> Finding | None:
    if (silence := history.silent_seconds) is None:
        raise NotCheckedError("Only trl-lens diagnose, on the lens's own records, can tell.")
    ends = [event for event in history.rows(EVENTS) if event["kind"] != "checkpoint"]
    if not ends or ends[-1]["kind"] == "finished":
        return None
    fix = "Start it again with resume_from_checkpoint=True."
    if ends[-1]["kind"] == "failed":
        message = "The run ended in an error."
        return Finding(Severity.CRITICAL, history.step, message, ends[-1]["detail"], fix)
    if history.killed_because:
        message = "The run was killed before it finished."
        return Finding(Severity.CRITICAL, history.step, message, history.killed_because, fix)
    slowest = history.series(MACHINE, "step_seconds").values.max() if history.has(MACHINE) else 0
    if silence < longest_silence(slowest):
        return None
    return Finding(
        Severity.CRITICAL,
        history.step,
        "The run has not finished, and its records have stopped.",
        f"The last was written {silence / 60:.0f} minutes ago. Its slowest recent step took "
        f"{slowest:.3g} s.",
        f"See whether the process was killed, or hangs in a collective or a data loader. {fix}",
    )
