"""Findings on the terminal, above any progress bar."""

import sys

from tqdm.auto import tqdm

from trl_lens.diagnosis import prose
from trl_lens.diagnosis.doctor import Diagnosis
from trl_lens.diagnosis.finding import Finding


def announce(finding: Finding) -> None:
    _say(prose.paragraph(finding))


def summarise(diagnosis: Diagnosis) -> None:
    lines = [prose.verdict(diagnosis), *map(prose.headline, diagnosis.findings)]
    _say("\n  ".join(lines + prose.outlook_lines(diagnosis.outlook, with_reason=False)))


def tell_cost(lens: float, training: float, closing: float, excess: str) -> None:
    """In seconds."""
    _say(
        f"It added {lens:,.1f} s to {training:,.1f} s of training ({lens / training:.1%}), "
        f"{closing:,.1f} s of that after the last step. {excess}".rstrip()
    )


def _say(text: str) -> None:
    tqdm.write(f"trl-lens: {text}", file=sys.stderr)
