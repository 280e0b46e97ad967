"""The tab while a run grows."""

import json
from urllib.parse import parse_qs, urlparse

import pytest
from playwright.sync_api import expect

from benchmarks.generated_run import GeneratedRun
from benchmarks.stage import tensorboard
from tests.support.showcase import surface_frames

CAMERA = "plot => plot._fullLayout.scene._scene.getCamera().eye"
LINE = "data.find((trace) => trace.meta.role === 'line')"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("live")


@pytest.fixture(scope="module")
def server(folder):
    with tensorboard(
        "--logdir", str(folder), "--load_fast=false", "--reload_interval=1"
    ) as started:
        yield started


def test_new_steps_are_fetched_alone_and_leave_zoom_camera_and_selection(folder, open_tab):
    run = GeneratedRun(folder / "growing").train(1000)
    run.add(*surface_frames(1000, "path"))
    tab = open_tab(run="growing", first=100, step=500)
    tab.drag("surface/3d", (0.3, 0.5), (0.6, 0.4))
    tab.until("surface/3d", "layout.scene.camera.eye.x < 1")
    camera = tab.plot("surface/3d").evaluate(CAMERA)
    tab.click("gradients/map", 0.5, 0.55)
    tab.until("gradients/map", "layout.shapes.length === 1")
    step = tab.field("Step").input_value()

    queries = []
    tab.page.on("request", lambda request: queries.append(parse_qs(urlparse(request.url).query)))
    run.train(200).add(*surface_frames(1200, "path"))
    tab.until("progress/loss", f"{LINE}.x.at(-1) === 1197")
    tab.until("gradients/map", "data[0].x.at(-1) > 1197")
    tab.until("surface/3d", "data[1].x.length === 1201")
    run.finish()

    asked = [json.loads(q["query"][0]) for q in queries if q.get("chart") == ["progress/loss"]]
    assert asked
    assert all(query["since"] >= 997 for query in asked)
    assert tab.plot("surface/3d").evaluate(CAMERA) == pytest.approx(camera)
    assert tab.read("gradients/map", "[layout.xaxis.range[0], layout.shapes.length]") == [100, 1]
    expect(tab.field("Step")).to_have_value(step)

    drawn = "data.map(({ x, y, z }) => [x, y, z])"
    fresh = open_tab(run="growing", first=100)
    for chart in ("progress/loss", "gradients/map"):
        assert tab.read(chart, drawn) == fresh.read(chart, drawn)
