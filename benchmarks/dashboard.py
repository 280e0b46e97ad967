"""How fast the Lens tab is on very long runs, in real TensorBoard and real Chromium.

    python -m benchmarks.dashboard [--folder KEEP_THE_RUNS_HERE] [--steps 1000000]

A time runs from the reader's action until every chart in sight is redrawn and painted.
"""

import json
import statistics
import tempfile
import urllib.request
from pathlib import Path
from typing import Annotated, Any

import typer
from playwright.sync_api import Browser, Frame, sync_playwright

from benchmarks.generated_run import SPIKE
from benchmarks.stage import SETTLED, chromium, open_lens, settle, tensorboard
from benchmarks.store import SPIKE_AT, large_run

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
    const plot = document.querySelector('[data-chart="gradients/map"] .plot');
    const { text, y, z } = plot.data[0];
    const top = z.flat().reduce((a, b) => Math.max(a, b));
    const row = z.findIndex((cells) => cells.includes(top));
    return [y[row], text[row][z[row].indexOf(top)], 10 ** top];
}"""


def generate(folder: Path, steps: int, seed: int = 0) -> None:
    if not folder.exists():
        large_run(folder, seed).train(steps).finish()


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
        "zoom": ("Last step", [steps // part for part in (2, 10, 30, 200, 1000)]),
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


def main(
    folder: Annotated[Path | None, typer.Option(help="Keep the generated runs here.")] = None,
    steps: Annotated[int, typer.Option(help="Of the long run. A million need 5 GB.")] = 1_000_000,
) -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = folder or Path(scratch)
        generate(folder / str(steps) / "run", steps)
        for seed in range(20):
            generate(folder / "twenty" / f"run-{seed:02}", 5000, seed)
        browser = chromium(playwright)
        print(f"| One run of {steps:,} steps | Median | Worst | Target | |")
        time_tab(
            browser, folder / str(steps), steps, ["Overview", "Gradients", "Heads", "Residuals"]
        )
        print("\n| Twenty runs of 5,000 steps | Median | Worst | Target | |")
        time_tab(browser, folder / "twenty", 5000, ["Compare"])
        browser.close()


if __name__ == "__main__":
    typer.run(main)
