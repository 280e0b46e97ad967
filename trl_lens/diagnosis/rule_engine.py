"""Applies the rules to a run's history as it grows."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from trl_lens.diagnosis.catalogue import RULES, Rule
from trl_lens.diagnosis.diagnosis import Diagnosis
from trl_lens.diagnosis.finding import Finding, NotApplicableError, NotCheckedError, Severity
from trl_lens.diagnosis.forecast import Forecast, forecast_of
from trl_lens.diagnosis.history import History
from trl_lens.diagnosis.verdict import by_importance
from trl_lens.schema.frames import Frame

# Set-up faults show at once, so every rule looks at every one of the first steps.
_CLOSELY_WATCHED_STEPS = 6
# Most causes are seen at sampled steps alone, so the loss may show their symptom first.
_STEPS_UNTIL_A_CAUSE_SHOWS = 10


class RuleEngine:
    """Each rule reports once, and again only if the severity has risen."""

    def __init__(self) -> None:
        self.history = History()
        self.findings: dict[str, Finding] = {}
        self._rules = list(RULES)
        self._not_checked = {rule.name: NotCheckedError("The run is too short.") for rule in RULES}
        self._looked_at = dict.fromkeys(self._not_checked, 0)
        self._reported_at: dict[str, int] = {}
        self._first_step: int | None = None

    def take(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            for index in range(len(frame.steps)):
                self.history.add(frame, index)

    def examine(self, *, closing: bool = False) -> list[Finding]:
        """Run the rules that are due, or all if the run is `closing`, and return new findings."""
        fresh, self.history.fresh = self.history.fresh, set()
        step = self.history.step
        self._first_step = self._first_step or step
        early = step < self._first_step + _CLOSELY_WATCHED_STEPS
        found = []
        with np.errstate(all="ignore"):
            for rule in self._rules:
                waited = early or step - self._looked_at[rule.name] >= rule.every
                due = (rule.every == 1 or waited) and not fresh.isdisjoint(rule.wakes_on)
                if (closing or due) and (finding := self._check(rule)):
                    found.append(finding)
        return found

    def diagnosis(self) -> Diagnosis:
        unchecked = self._not_checked
        inapplicable = {rule.name for rule in RULES if not rule.applies(self.history)}
        inapplicable |= {n for n, why in unchecked.items() if isinstance(why, NotApplicableError)}
        return Diagnosis(
            self.history.step,
            by_importance(self.findings.values()),
            {name: str(why) for name, why in unchecked.items()},
            frozenset(inapplicable.intersection(unchecked)),
            self.forecast(),
        )

    def forecast(self) -> Forecast:
        with np.errstate(all="ignore"):
            return forecast_of(self.history, self.findings)

    def _check(self, rule: Rule) -> Finding | None:
        self._looked_at[rule.name] = self.history.step
        said = [self.findings[name] for name in (rule.name, *rule.causes) if name in self.findings]
        # An `info` finding explains nothing, and a symptom more severe than its cause is reported.
        covered = max(
            (f.severity.rank for f in said if f.rule == rule.name or f.severity != Severity.INFO),
            default=-1,
        )
        try:
            finding = rule.judge(self.history)
        except NotCheckedError as reason:
            if rule.name in self._not_checked:
                self._not_checked[rule.name] = type(reason)(str(reason))
            return None
        except Exception as error:
            # One rule's failure must not silence the others.
            self._rules = [other for other in self._rules if other is not rule]
            self._not_checked[rule.name] = NotCheckedError(
                f"Stopped by {type(error).__name__}: {error}."
            )
            return None
        self._not_checked.pop(rule.name, None)
        if finding is None or finding.severity.rank <= covered:
            return None
        self.findings[rule.name] = replace(finding, rule=rule.name)
        self._reported_at[rule.name] = self.history.step
        self._withdraw_symptoms_of(self.findings[rule.name])
        return self.findings[rule.name]

    def _withdraw_symptoms_of(self, cause: Finding) -> None:
        """A finding from before a resume has no report step, and stays."""
        symptoms = {rule.name for rule in RULES if cause.rule in rule.causes} - {cause.rule}
        for name in symptoms & self.findings.keys() & self._reported_at.keys():
            is_as_severe = self.findings[name].severity == cause.severity == Severity.WARNING
            if (
                is_as_severe
                and self.history.step - self._reported_at[name] < _STEPS_UNTIL_A_CAUSE_SHOWS
            ):
                del self.findings[name]
