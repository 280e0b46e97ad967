"""Finds runs for the commands that also read logs which the lens did not write."""

from trl_lens.diagnosis.plain_logs import read_plain_logs
from trl_lens.runs.recording import Recording
from trl_lens.runs.run import NoRunsError, read_recordings


def any_runs(path: str) -> dict[str, Recording]:
    """The lens's runs under `path`, or if there are none, its plain logs."""
    try:
        return read_recordings(path)
    except NoRunsError as error:
        if runs := read_plain_logs(path):
            return runs
        hint = "There is no trainer_state.json either, and no TensorBoard scalar named loss."
        raise NoRunsError(f"{error} {hint}") from None
