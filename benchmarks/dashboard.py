"""How quick the Lens tab is on very long runs, in real TensorBoard and real Chromium.

    python -m benchmarks.dashboard [--folder KEEP_THE_RUNS_HERE] [--no-growth]

A time runs from the reader's action until every chart in sight is redrawn and painted.
"""

import json
import multiprocessing
import statistics
import tempfile
import time
import timeit
import urllib.request
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer
from playwright.sync_api import Browser, Frame, sync_playwright

from benchmarks.generated_run import SPIKE, GeneratedRun
from benchmarks.stage import SETTLED, chromium, open_lens, settle, tensorboard
from trl_lens.runs.run import read_recordings
from trl_lens.views.dashboard import Dashboard
from trl_lens.views.wire import Query, to_json

STEPS, BLOCKS, HEADS, SAMPLE_EVERY = 100_000, 80, 64, 100
SPIKE_AT = (61_803, 37)
REPEATS = 5

_ACT = f"""async ([label, value]) => {{
    const labels = [...document.querySelectorAll("label")];
    const named = labels.find((l) => l.innerText.startsWith(label));
    const field = document.querySelector(`[aria-label="${{label}}"]`) ?? named.control;
    const began = performance.now();
    field.value = value;
    ["input", "change"].forEach((kind) => field.dispatchEvent(new Event(kind)));
    const frame = () => new Promise(requestAnimationFrame);
    do await frame(); while (!({SETTLED})());
    await frame();
    return performance.now() - began;
}}"""
_FIRST_CHART = "() => document.querySelector('.card[aria-busy=false] .main-svg') && Date.now()"
_BRIGHTEST = """() => {
    const { x, y, z } = document.querySelector('[data-chart="gradients/map"] .plot').data[0];
    const top = z.flat().reduce((a, b) => Math.max(a, b));
    const row = z.findIndex((cells) => cells.includes(top));
    return [y[row], x[z[row].indexOf(top)], 10 ** top];
}"""


def generate(folder: Path, steps: int, seed: int = 0) -> None:
    if not folder.exists():
        settings = {"learning_rate": f"{1e-5 * (seed + 1):g}"}
        run = GeneratedRun(folder, BLOCKS, HEADS, SAMPLE_EVERY, SPIKE_AT, settings, seed)
        run.train(steps).finish()


def report(what: str, values: list[float], target: float, unit: str) -> None:
    median, worst = statistics.median(values), max(values)
    verdict = "met" if worst <= target else "met by the median" if median <= target else "MISSED"
    print(
        f"| {what} | {median:,.0f} | {worst:,.0f} | {target:,.0f} {unit} | {verdict} |", flush=True
    )


def time_actions(lens: Frame, view: str, steps: int) -> None:
    lens.get_by_role("button", name=view, exact=True).click()
    settle(lens)
    actions: dict[str, tuple[str, list[Any]]] = {
        "zoom": ("Last step", [steps // part for part in (2, 3, 10, 30, 100)]),
        "step": ("Step cursor", [steps * part // 7 for part in range(1, 6)]),
        "filter by block": ("Last block", [70, 60, 40, 20, 10]),
        "filter by kind": ("Kind", ["mlp", "attention", "norm", "mlp", "attention"]),
        "filter by name": ("Search layers", ["q_proj", "down", "layers.7", "norm", "layers.1"]),
    }
    for action, (label, values) in actions.items():
        times = [lens.evaluate(_ACT, [label, value]) for value in values]
        report(f"{view}: {action}", times, 300, "ms")
        lens.evaluate(_ACT, [label, steps if action == "step" else ""])


def time_tab(browser: Browser, folder: Path, steps: int, views: list[str]) -> None:
    with tensorboard("--logdir", str(folder)) as server:
        index = f"{server.url}data/plugin/trl_lens/index"
        while json.load(urllib.request.urlopen(index))["loading"]:
            pass
        # TensorBoard's own loader reads the folder too.
        while any(child.cpu_percent(1) > 20 for child in server.process.children()):
            pass
        from_page, from_frame = [], []
        for repeat in range(REPEATS):
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            lens = open_lens(page, server.url, f"lens.view={views[0].lower()}")
            drawn = lens.wait_for_function(_FIRST_CHART).json_value()
            from_page.append(drawn - page.evaluate("performance.timeOrigin"))
            from_frame.append(drawn - lens.evaluate("performance.timeOrigin"))
            if repeat < REPEATS - 1:
                page.close()
        report("first chart, from opening the tab", from_frame, 2000, "ms")
        report("first chart, with TensorBoard's own page", from_page, 2000, "ms")
        settle(lens)
        lens.evaluate("performance.setResourceTimingBufferSize(1e5)")
        if steps > SPIKE_AT[0]:
            layer, step, value = lens.evaluate(_BRIGHTEST)
            print(f"| brightest cell | {layer} | step {step:,.0f} | {SPIKE:g} | {value:.0f} |")
        for view in views:
            time_actions(lens, view, steps)
        sizes = lens.evaluate(
            "performance.getEntriesByType('resource').map((r) => r.decodedBodySize)"
        )
        report("reply, uncompressed", [size / 1e3 for size in sizes], 2000, "kB")
        page.close()


def measure_reading(folder: Path) -> dict[str, float]:
    """The server's side alone, in a fresh process."""
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    dashboard = Dashboard(read_recordings(folder))
    dashboard.prepare()
    loading = time.perf_counter() - began
    query = Query(list(dashboard.runs))
    return {
        "events (MB)": sum(path.stat().st_size for path in folder.rglob("events*")) / 1e6,
        "loading (s)": loading,
        "memory (MB)": (psutil.Process().memory_info().rss - before) / 1e6,
        "gradient map (ms)": _median_ms(lambda: to_json(dashboard.panel("gradients/map", query))),
    }


def _median_ms(work: Callable[[], object]) -> float:
    return 1e3 * statistics.median(timeit.repeat(work, number=1, repeat=REPEATS))


def main(
    folder: Annotated[Path | None, typer.Option(help="Keep the generated runs here.")] = None,
    growth: Annotated[bool, typer.Option(help="Also read 1,000,000 steps: 4 GB.")] = True,
) -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = folder or Path(scratch)
        generate(folder / "long" / "run", STEPS)
        for seed in range(20):
            generate(folder / "twenty" / f"run-{seed:02}", 5000, seed)
        browser = chromium(playwright)
        print(f"| One run of {STEPS:,} steps | Median | Worst | Target | |")
        time_tab(browser, folder / "long", STEPS, ["Overview", "Gradients", "Heads", "Residuals"])
        print("\n| Twenty runs of 5,000 steps | Median | Worst | Target | |")
        time_tab(browser, folder / "twenty", 5000, ["Compare"])
        browser.close()
        if growth:
            generate(folder / "longer" / "run", 10 * STEPS)
            fresh = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
                small, large = pool.map(measure_reading, [folder / "long", folder / "longer"])
            print(f"\n| Growth | {STEPS:,} steps | {10 * STEPS:,} steps | Factor |")
            for what, value in small.items():
                print(f"| {what} | {value:,.1f} | {large[what]:,.1f} | {large[what] / value:.1f} |")


if __name__ == "__main__":
    typer.run(main)
