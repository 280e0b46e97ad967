"""Reads back what diagnosis said of a run."""

from tests.support.recording import failures, only_run
from trl_lens.diagnosis.review import review
from trl_lens.runs.run import read_recordings


def reviewed(folder, **options):
    """The diagnosis afterwards. No rule and no probe may have failed, as containment would hide."""
    (recording,) = read_recordings(folder).values()
    diagnosis = review(recording, **options)
    assert failures(only_run(folder)) == {}
    assert [why for why in diagnosis.not_checked.values() if "Stopped by" in why] == []
    return diagnosis


def alarms(diagnosis):
    return [finding for finding in diagnosis.findings if finding.severity != "info"]
