"""Compares the findings on our own faults, and on healthy runs, with the truth."""

from collections import defaultdict
from collections.abc import Iterator

from benchmarks.diagnosis.cases import Case, share


def score_faults(cases: list[Case]) -> Iterator[str]:
    by_rule = defaultdict(list)
    for case in cases:
        by_rule[case.truth["rule"]].append(case)
    yield "| Rule | Named | Placed | In time | Alone | From the plain log | rldoctor warns | with |"
    yield "|---" * 8 + "|"
    for rule, own in [*sorted(by_rule.items()), ("all", cases)]:
        placed = [case.is_placed for case in own if case.truth["block"]]
        others = [case.rldoctor for case in own if case.rldoctor is not None]
        logged = [case for case in own if (case.folder / "trainer_state.json").exists()]
        cells = [
            share([case.named is not None for case in own]),
            share(placed) if placed else "",
            share([case.is_prompt for case in own]),
            share([case.alarms == [case.named] for case in own]),
            share([case.is_named_from_the_plain_log for case in logged]) if logged else "",
            share([bool(said) for said in others]) if others else "",
            ", ".join(sorted({name for said in others for name in said})) * (rule != "all"),
        ]
        yield f"| {rule} | {' | '.join(cells)} |"
    for case in cases:
        if case.alarms != [case.named] or (case.truth["block"] and not case.is_placed):
            said = [(f.rule, f.module, f.head) for f in case.alarms]
            yield f"  {case.folder.name}: {case.truth}; found {said}"


def score_healthy(cases: list[Case]) -> Iterator[str]:
    yield f"\nHealthy runs without a warning: {share([not case.alarms for case in cases])}"
    yield f"Without an info finding either: {share([not case.findings for case in cases])}"
    others = [not case.rldoctor for case in cases if case.rldoctor is not None]
    yield f"Without a warning from rldoctor: {share(others)}"
    for case in cases:
        for finding in case.alarms:
            yield f"  {case.folder.name}: {finding.rule} at step {finding.step}. {finding.evidence}"
