"""Findings as plain text. Nothing in it is read as markup."""

from trl_lens.diagnosis.finding import Finding


def headline(finding: Finding) -> str:
    place = f" in {finding.module}" if finding.module else ""
    place += "" if finding.head is None else f", head {finding.head}"
    return printable(f"{finding.severity}: {finding.rule} from step {finding.step}{place}")


def paragraph(finding: Finding, *, is_verdict: bool = False) -> str:
    """For the finding behind the verdict, the message and the fix have been printed already."""
    whole = (finding.message, finding.evidence, f"Try: {finding.fix}")
    lines = (finding.evidence,) if is_verdict else whole
    return "\n  ".join([headline(finding), *map(printable, lines)])


def printable(text: str) -> str:
    """Names and texts come from the user's files, so terminal control characters are escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
