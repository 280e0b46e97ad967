"""A real run in format 1, with a resume and a spike. Every release must open it, whole.

Never record it again: that would hide the break that it is there to catch.
"""

import json
import zlib
from pathlib import Path

import pytest

import trl_lens
from tests.support.commands import run_command

FOLDER = Path(__file__).parents[1] / "fixtures" / "format_1"
EXPECTED = json.loads((FOLDER / "tables.json").read_text())


def digests(table):
    """A checksum of each column's values."""

    def text(value):
        return value if isinstance(value, str) else f"{float(value):.9g}"

    return {
        name: zlib.crc32(repr([(row, text(v)) for row, v in column.dropna().items()]).encode())
        for name, column in table.items()
    }


@pytest.mark.parametrize("name", EXPECTED)
def test_a_table_has_the_values_that_were_recorded(name):
    table = trl_lens.read(FOLDER)["first"].table(name)
    assert digests(table[list(EXPECTED[name])]) == EXPECTED[name]


def test_it_is_diagnosed_and_drawn(tmp_path):
    (diagnosis,) = json.loads(run_command("diagnose", FOLDER, "--json").stdout).values()
    assert diagnosis["step"] == 24
    assert ("gradient-spike", 17) in [(f["rule"], f["step"]) for f in diagnosis["findings"]]
    assert "Wrote" in run_command("report", FOLDER, "--output", tmp_path / "report.html").stdout
