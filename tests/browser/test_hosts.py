"""The other ways to start TensorBoard, and the report."""

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from benchmarks.generated_run import GeneratedRun
from benchmarks.stage import tensorboard
from tests.support.showcase import MARKUP
from tests.support.tab import Tab, colourful_share
from trl_lens.cli import app

pytestmark = [pytest.mark.integration, pytest.mark.in_full("report")]


def test_the_python_loader_under_a_prefix_with_named_folders(open_tab, logdir):
    spec = f"old:{logdir / 'long'},new:{logdir}"
    flags = ("--logdir_spec", spec, "--path_prefix", "/some/where", "--load_fast=false")
    with tensorboard(*flags) as server:
        assert "/some/where" in server.url
        tab = open_tab(server.url, run="old", view="gradients")
        expect(tab.field("Runs")).to_contain_text("new/showcase")
        assert tab.read("gradients/map", "data[0].zmax") > 2.99


def test_an_empty_folder_a_first_run_and_a_server_that_stops(open_tab, tmp_path):
    with tensorboard("--logdir", str(tmp_path)) as server:
        tab = open_tab(server.url, run="")
        expect(tab.frame.locator(".welcome")).to_contain_text(f"{tmp_path} holds no runs.")
        expect(tab.frame.locator(".welcome")).to_contain_text("report_to")
        GeneratedRun(tmp_path / "first").train(1).finish()
        tab.until("progress/loss", "data[0].y.length === 1")
    expect(tab.frame.get_by_role("alert")).to_contain_text("Check that it is still running.")
    assert tab.read("progress/loss", "data[0].y.length") == 1


def test_the_report_works_from_a_file(new_page, logdir, tmp_path):
    report = tmp_path / "report.html"
    assert CliRunner().invoke(app, ["report", str(logdir), "--output", str(report)]).exit_code == 0
    page = new_page(offline=True, color_scheme="dark")
    page.goto(f"{report.as_uri()}#lens.run=showcase")
    tab = Tab(page, page.main_frame)
    expect(tab.field("Findings")).to_contain_text(MARKUP)
    expect(tab.field("Dark")).to_be_checked()
    assert colourful_share(tab.plot("surface/3d").screenshot()) > 0.1
    tab.select("plane", "random")
    expect(tab.card("surface/3d")).to_contain_text("Do not trust this surface")

    tab.frame.get_by_role("button", name="anomalous-head").click()
    expect(tab.card("heads/gradient")).to_contain_text("at step 150")
    expect(tab.card("heads/gradient_history").get_by_label("block")).to_have_value("model.layers.4")
    tab.type("Last step", 50)
    tab.until("heads/gradient_history", "data.at(-1).x.at(-1) === 50")

    tab.go("Compare")
    tab.field("Compare long").uncheck()
    tab.until("compare/loss", "data.every((trace) => trace.name !== 'long')")
    page.wait_for_function("location.hash.includes('lens.view=compare')")


def test_the_report_works_in_a_sandboxed_frame_as_in_wandb(new_page, logdir, tmp_path):
    report = tmp_path / "report.html"
    CliRunner().invoke(app, ["report", str(logdir), "--run", "showcase", "--output", str(report)])
    page = new_page()
    page.clock.install()
    page.set_content('<iframe sandbox="allow-scripts" width="1200" height="800"></iframe>')
    page.locator("iframe").evaluate("(frame, html) => { frame.srcdoc = html }", report.read_text())
    inside = page.frame_locator("iframe")
    inside.get_by_role("button", name="Heads", exact=True).click()
    expect(inside.locator(".card").first).to_have_attribute("aria-busy", "false")
    # A sandbox forbids changing the address. Run the timer that would try.
    page.clock.run_for(1000)
