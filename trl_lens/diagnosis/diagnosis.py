"""The result of applying the rules to a run, and its text."""

import html
from collections import defaultdict
from dataclasses import dataclass

from trl_lens.diagnosis.finding import Finding, Severity
from trl_lens.diagnosis.outlook import Outlook
from trl_lens.diagnosis.prose import paragraph, printable
from trl_lens.diagnosis.verdict import TREND_WORDS, Verdict, verdict_of


@dataclass(frozen=True, repr=False)
class Diagnosis:
    step: int
    findings: list[Finding]
    """The most important first."""
    not_checked: dict[str, str]
    """Why, by rule."""
    inapplicable: frozenset[str]
    """Those of `not_checked` that could not have found anything in this kind of run."""
    outlook: Outlook

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings, self.outlook.metric, self.outlook.trend)

    def reaches(self, severity: Severity) -> bool:
        return any(finding.severity.rank >= severity.rank for finding in self.findings)

    def __repr__(self) -> str:
        return self.as_text(verbose=False)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(repr(self))}</pre>'

    def as_text(self, *, verbose: bool) -> str:
        parts = [
            "\n  ".join(self.verdict_lines()),
            *(paragraph(f, is_verdict=f.rule == self.verdict.rule) for f in self.findings),
            "\n".join(self.outlook_lines()),
            "\n".join(self.not_checked_lines(verbose=verbose)),
        ]
        return "\n\n".join(filter(None, parts))

    def verdict_lines(self) -> list[str]:
        verdict = self.verdict
        lines = [f"{verdict.state.capitalize()} after {self.step:,} steps. {verdict.message}"]
        return list(map(printable, lines + [f"Try: {verdict.fix}"] * bool(verdict.fix)))

    def outlook_lines(self, *, with_reason: bool = True) -> list[str]:
        """Without a problem, the verdict has said the trend."""
        outlook, lines = self.outlook, []
        if outlook.trend and self.verdict.rule:
            lines.append(f"The {outlook.metric} {TREND_WORDS[outlook.trend]}.")
        if outlook.value is not None:
            lines.append(
                f"Forecast: a {outlook.metric} of {outlook.value:.4g} at step {outlook.final_step} "
                f"(80%: {outlook.low:.4g} to {outlook.high:.4g})."
            )
        elif with_reason:
            lines.append(f"No forecast. {outlook.abstained}")
        advice = outlook.advice.removeprefix(self.verdict.fix).strip()
        return lines + [printable(f"Advice: {advice}")] * bool(advice)

    def not_checked_lines(self, *, verbose: bool) -> list[str]:
        by_reason = defaultdict(list)
        for rule, reason in self.not_checked.items():
            if rule not in self.inapplicable:
                by_reason[reason].append(rule)
        if by_reason and not verbose:
            count = sum(map(len, by_reason.values()))
            return [f"{count} rules lacked data. trl-lens diagnose --verbose says which and why."]
        return [
            printable(f"Not checked: {', '.join(rules)}. {why}") for why, rules in by_reason.items()
        ]
