"""Records the benchmark's runs, and scores them.

python -m benchmarks.diagnosis record /tmp/runs --data preferences.jsonl
python -m benchmarks.diagnosis score /tmp/runs
"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from benchmarks.diagnosis.splits import SPLITS

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

SplitName = Literal["tuning", "held-out"]


@app.command()
def record(
    folder: Path,
    data: Annotated[Path, typer.Option(help="JSON Lines with prompt, chosen and rejected.")],
    split: SplitName = "held-out",
) -> None:
    """Train the runs that are not in the folder yet."""
    from benchmarks.diagnosis.record import record

    record(folder / split, SPLITS[split], data)


@app.command()
def score(folder: Path, split: SplitName = "held-out") -> None:
    """Judge the recorded runs with today's rules. rldoctor is asked too, if it is installed."""
    from benchmarks.diagnosis.score import score

    for line in score(folder / split):
        print(line, flush=True)


if __name__ == "__main__":
    app()
