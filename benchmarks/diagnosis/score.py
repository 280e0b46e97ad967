"""Judges recorded runs from their events, and holds the verdicts against the truth."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module, util
from pathlib import Path
from typing import Any

import numpy as np

from trl_lens.diagnosis.finding import Finding, Severity
from trl_lens.diagnosis.review import review
from trl_lens.runs.recording import Recording
from trl_lens.runs.run import read_recordings
from trl_lens.schema import tables

# "Where it is" and "where it ended" are both the mean of this many steps.
_STEPS_AVERAGED = 10


@dataclass
class Case:
    folder: Path
    truth: dict[str, Any]

    @cached_property
    def recording(self) -> Recording:
        return read_recordings(self.folder / "run")["."]

    @cached_property
    def findings(self) -> list[Finding]:
        return review(self.recording).findings

    @property
    def alarms(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity != Severity.INFO]

    @property
    def named(self) -> Finding | None:
        return next((f for f in self.alarms if f.rule == self.truth["rule"]), None)

    @property
    def is_placed(self) -> bool:
        found, block = self.named, self.truth["block"]
        in_block = found is not None and f"{found.module}.".startswith(f"{block}.")
        return found is not None and in_block and found.head == self.truth["head"]

    @property
    def is_prompt(self) -> bool:
        """Found within the first 5 steps, or within 10 of a later onset."""
        deadline = 5 if self.truth["onset"] == 1 else self.truth["onset"] + 10
        findings = review(self.recording, until=deadline).findings
        return any(f.rule == self.truth["rule"] and f.severity != Severity.INFO for f in findings)

    @cached_property
    def rldoctor(self) -> list[str] | None:
        """Its warnings on the trainer's log, if there is a log and it is installed."""
        log = self.folder / "trainer_state.json"
        if not log.exists() or util.find_spec("rl_doctor") is None:
            return None
        other = import_module("rl_doctor")
        run = other.run_from_records(json.loads(log.read_text())["log_history"])
        return [
            f.detector for f in other.diagnose(run).findings if f.severity >= other.Severity.WARNING
        ]


def score(folder: Path) -> Iterator[str]:
    faults, healthy, swept = (_cases(folder / part) for part in ("faults", "healthy", "sweeps"))
    yield from _faults(faults)
    yield from _healthy(healthy)
    yield from _rates(swept)
    yield from _forecasts(swept + healthy)


def _cases(folder: Path) -> list[Case]:
    truths = sorted(folder.rglob("truth.json"))
    return [Case(truth.parent, json.loads(truth.read_text())) for truth in truths]


def _share(flags: list[bool]) -> str:
    return f"{sum(flags)} of {len(flags)}" + (f" ({np.mean(flags):.0%})" if len(flags) > 20 else "")


def _faults(cases: list[Case]) -> Iterator[str]:
    by_rule = defaultdict(list)
    for case in cases:
        by_rule[case.truth["rule"]].append(case)
    yield "| Rule | Named | Placed | In time | Alone | rldoctor warns | with |"
    yield "|---" * 7 + "|"
    for rule, own in [*sorted(by_rule.items()), ("all", cases)]:
        placed = [case.is_placed for case in own if case.truth["block"]]
        others = [case.rldoctor for case in own if case.rldoctor is not None]
        cells = [
            _share([case.named is not None for case in own]),
            _share(placed) if placed else "",
            _share([case.is_prompt for case in own]),
            _share([case.alarms == [case.named] for case in own]),
            _share([bool(said) for said in others]) if others else "",
            ", ".join(sorted({name for said in others for name in said})) * (rule != "all"),
        ]
        yield f"| {rule} | {' | '.join(cells)} |"
    for case in cases:
        if case.alarms != [case.named] or (case.truth["block"] and not case.is_placed):
            said = [(f.rule, f.module, f.head) for f in case.alarms]
            yield f"  {case.folder.name}: {case.truth}; found {said}"


def _healthy(cases: list[Case]) -> Iterator[str]:
    yield f"\nHealthy runs without a warning: {_share([not case.alarms for case in cases])}"
    yield f"Without a remark either: {_share([not case.findings for case in cases])}"
    others = [not case.rldoctor for case in cases if case.rldoctor is not None]
    yield f"Without a warning from rldoctor: {_share(others)}"
    for case in cases:
        for finding in case.alarms:
            yield f"  {case.folder.name}: {finding.rule} at step {finding.step}. {finding.evidence}"


def _rates(cases: list[Case]) -> Iterator[str]:
    by_sweep = defaultdict(list)
    for case in cases:
        by_sweep[case.folder.parent].append(case)
    advised, warned, quiet, misses = [], [], [], []
    for runs in by_sweep.values():
        best = min(runs, key=lambda run: np.nan_to_num(run.truth["final_loss"], nan=np.inf))
        quiet.append(not any(finding.rule.startswith("lr-") for finding in best.alarms))
        for run in runs:
            decades = round(np.log10(run.truth["rate"] / best.truth["rate"]), 1)
            said = {f.rule: f.severity for f in run.findings if f.rule.startswith("lr-")}
            right = "lr-too-high" if decades > 0 else "lr-too-low"
            if abs(decades) >= 1:
                advised.append(set(said) == {right})
                warned.append(advised[-1] and said[right] != Severity.INFO)
            if (abs(decades) >= 1 and not advised[-1]) or (run is best and said):
                name = run.folder.parent.name
                misses.append(f"  {name} at {decades:+} decades: {[*map(str, said.items())]}")
    yield f"\nRates 10 times or more off, with the right direction: {_share(advised)}"
    yield f"With it as a warning, not only as a remark: {_share(warned)}"
    yield f"Best rates without a rate warning: {_share(quiet)}"
    yield from misses


def _forecasts(cases: list[Case]) -> Iterator[str]:
    errors, stays, covered, abstained = [], [], [], 0
    for case in cases:
        policy = case.recording.frames(tables.POLICY)
        frames, column = (
            (policy, "reward") if policy else (case.recording.frames(tables.STEPS), "loss")
        )
        values = np.concatenate([frame.column(column)[:, 0] for frame in frames])
        third, final = len(values) // 3, values[-_STEPS_AVERAGED:].mean()
        outlook = review(case.recording, until=third).outlook
        if outlook.value is None or outlook.low is None or outlook.high is None:
            abstained += 1
            continue
        errors.append(abs(outlook.value - final))
        stays.append(abs(values[third - _STEPS_AVERAGED : third].mean() - final))
        covered.append(bool(outlook.low <= final <= outlook.high))
    yield f"\nForecasts from the first third: {len(errors)} made, {abstained} abstained"
    for name, average in (("Mean", np.mean), ("Median", np.median)):
        own, other = average(errors), average(stays)
        yield f"{name} error: {own:.3f}, against {other:.3f} for staying ({own / other:.2f} times)"
    yield f"Covered by the 80% interval: {_share(covered)}"
