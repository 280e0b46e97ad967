"""A diagnosis as plain text. Nothing in it is read as markup."""

from collections import defaultdict

from trl_lens.diagnosis.doctor import Diagnosis
from trl_lens.diagnosis.finding import Finding, Severity
from trl_lens.diagnosis.outlook import Outlook


def headline(finding: Finding) -> str:
    place = f" in {finding.module}" if finding.module else ""
    place += "" if finding.head is None else f", head {finding.head}"
    return printable(f"{finding.severity}: {finding.rule} from step {finding.step}{place}")


def paragraph(finding: Finding) -> str:
    lines = (finding.message, finding.evidence, f"Try: {finding.fix}")
    return "\n  ".join([headline(finding), *map(printable, lines)])


def verdict(diagnosis: Diagnosis) -> str:
    severities = [finding.severity for finding in diagnosis.findings]
    counts = [f"{severities.count(s)} {s}" for s in reversed(Severity) if s in severities]
    unchecked = len(diagnosis.not_checked)
    found = f"findings: {', '.join(counts)}" if counts else "no findings"
    return f"{diagnosis.step} steps, {found}" + f"; {unchecked} rules not checked" * bool(unchecked)


def outlook_lines(outlook: Outlook, *, with_reason: bool = True) -> list[str]:
    lines = [f"Trend of the {outlook.metric}: {outlook.trend or 'not known'}."]
    if outlook.value is not None:
        lines.append(
            f"Forecast: a {outlook.metric} of {outlook.value:.4g} at step {outlook.final_step} "
            f"(80%: {outlook.low:.4g} to {outlook.high:.4g})."
        )
    elif with_reason:
        lines.append(f"No forecast. {outlook.abstained}")
    return lines + [printable(f"Advice: {outlook.advice}")] * bool(outlook.advice)


def not_checked_lines(diagnosis: Diagnosis) -> list[str]:
    by_reason = defaultdict(list)
    for rule, reason in diagnosis.not_checked.items():
        by_reason[reason].append(rule)
    return [
        printable(f"Not checked: {', '.join(rules)}. {why}") for why, rules in by_reason.items()
    ]


def printable(text: str) -> str:
    """Names and texts come from the user's files, and must not steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
