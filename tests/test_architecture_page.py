"""The recipe of docs/architecture.md, followed to the letter in a copy of the project."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_measurement_is_added_in_three_files(tmp_path):
    for folder in ("trl_lens", "tests", "benchmarks"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    recipe = (ROOT / "docs/architecture.md").read_text().partition("## Adding a measurement")[2]
    (tables, table), *new_files = re.findall(r"`(\S+\.py)`.*?```python\n(.*?)```", recipe, re.S)
    assert len(new_files) == 2
    declared = tmp_path / tables
    declared.write_text(declared.read_text().replace("\nTABLES = ", f"\n{table}\nTABLES = "))
    for name, source in new_files:
        (tmp_path / name).write_text(source)

    tests = [new_files[-1][0], "tests/views/test_charts.py", "-k", "peaks or have_charts"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", *tests], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    assert "largest_element PASSED" in done.stdout
    assert "labelled_plotly_figure[gradients/peaks] PASSED" in done.stdout
