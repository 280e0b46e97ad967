import base64
import gzip
import json
import re
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.generated_run import GeneratedRun
from trl_lens.cli import app
from trl_lens.runs.codec import Start
from trl_lens.schema import tables
from trl_lens.sinks.events import EventSink
from trl_lens.sinks.report import ReportSink

pytestmark = pytest.mark.in_full("report")


def archive_in(path):
    (packed,) = re.findall(r'<script id="archive"[^>]*>([^<]*)</script>', path.read_text())
    return json.loads(gzip.decompress(base64.b64decode(packed)))


def loss_steps(path):
    (entry,) = (e for e in archive_in(path)["entries"] if e["chart"] == "progress/loss")
    return entry["panel"]["figure"]["data"][0]["x"]


def test_a_report_holds_every_card_of_its_run(showcase_folder, tmp_path):
    output = tmp_path / "new" / "out.html"
    result = CliRunner().invoke(app, ["report", str(showcase_folder), "--output", str(output)])
    assert str(output) in result.output
    archive = archive_in(output)
    cards = {
        (c["chart"], c["part"]) for view in archive["details"][0]["views"] for c in view["cards"]
    }
    assert {(entry["chart"], entry["part"]) for entry in archive["entries"]} == cards


def test_the_report_of_a_large_run_is_under_five_megabytes(tmp_path):
    GeneratedRun(tmp_path, blocks=32, heads=32).train(5000).finish()
    ReportSink(tmp_path, tmp_path.name).publish(5000)
    assert 2_000_000 < (tmp_path / "report.html").stat().st_size < 5_000_000


def test_a_folder_as_the_output_is_refused(showcase_folder, tmp_path):
    result = CliRunner().invoke(app, ["report", str(showcase_folder), "--output", str(tmp_path)])
    assert "is a folder" in str(result.exception)


def test_a_write_that_fails_leaves_the_last_report_whole(tmp_path, monkeypatch):
    run, sink = GeneratedRun(tmp_path).train(5), ReportSink(tmp_path, tmp_path.name)
    sink.publish(5)
    run.train(5).finish()

    def fill_the_disk(path, data):
        path.write_text("half")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):  # noqa: PT012
        patch.setattr(Path, "write_bytes", fill_the_disk)
        sink.publish(10)
    assert loss_steps(tmp_path / "report.html")[-1] == 5
    assert {path.name for path in tmp_path.iterdir()} == {"report.html", "trl_lens"}
    sink.publish(10)
    assert loss_steps(tmp_path / "report.html")[-1] == 10


def test_a_resumed_runs_report_has_its_earlier_steps_and_no_other_run(tmp_path):
    for folder, run_id, steps in (
        ("a", "mine", [1, 2]),
        ("b", "other", [1]),
        ("b", "mine", [3, 4]),
    ):
        sink = EventSink(tmp_path / folder, Start(run_id, time.time_ns(), steps[0] - 1))
        sink.write([tables.STEPS.at(step, loss=1) for step in steps])
        sink.close()
    ReportSink(tmp_path / "b", "mine").publish(4)
    assert loss_steps(tmp_path / "b" / "report.html") == [1, 2, 3, 4]
