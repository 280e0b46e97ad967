"""Real TensorBoard and real Chromium, for the tests, the benchmark and the docs' pictures."""

import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from playwright.sync_api import Browser, Frame, Page, Playwright

PATIENCE_SECONDS = 120

_CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
    # WebGL without a graphics card.
    "--use-angle=swiftshader-webgl",
    "--enable-unsafe-swiftshader",
]

SETTLED = """() => {
    const seen = (card) => {
        const { top, bottom } = card.getBoundingClientRect();
        const main = card.closest("main").getBoundingClientRect();
        return top < main.bottom && bottom > main.top;
    };
    const busy = [...document.querySelectorAll(".card[aria-busy=true]")];
    return document.querySelector(".cards") && !busy.some(seen);
}"""
"""Whether every chart in sight is drawn and up to date."""


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process


@contextmanager
def tensorboard(*flags: str) -> Iterator[Server]:
    """TensorBoard on a free port of loopback."""
    command = [sys.executable, "-m", "tensorboard.main", "--host=127.0.0.1", "--port=0", *flags]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as output:
            process = psutil.Popen(command, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (found := re.search(r" at (http://\S+) ", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"TensorBoard did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield Server(found[1], process)
        finally:
            if process.poll() is None:
                for started in [*process.children(), process]:
                    started.kill()
            process.wait()


def chromium(playwright: Playwright, *flags: str) -> Browser:
    """The one on the PATH, else Playwright's own."""
    path = shutil.which("chromium")
    return playwright.chromium.launch(executable_path=path, args=[*_CHROMIUM_FLAGS, *flags])


def open_lens(page: Page, url: str, state: str = "") -> Frame:
    """Open the Lens tab. `state` is as in the address bar: `lens.view=heads&lens.step=10`."""
    page.set_default_timeout(PATIENCE_SECONDS * 1000)
    page.goto(f"{url}#trl_lens&{state}".rstrip("&"))
    return lens_frame(page)


def lens_frame(page: Page) -> Frame:
    element = page.wait_for_selector("iframe[src*=trl_lens]")
    frame = element.content_frame() if element else None
    assert frame is not None
    frame.wait_for_selector(".app, .welcome")
    return frame


def settle(lens: Frame | Page) -> None:
    lens.wait_for_function(SETTLED)
