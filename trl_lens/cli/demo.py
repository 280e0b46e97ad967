"""`trl-lens demo`: a real fine-tune to watch."""

import contextlib
import logging
import threading
import time
from pathlib import Path
from typing import Annotated

import typer

from trl_lens.cli.data_file import read_examples
from trl_lens.extras import require


def demo(
    model: Annotated[
        str, typer.Option(help="A causal language model: its name on the Hub, or a folder.")
    ] = "distilbert/distilgpt2",
    data: Annotated[
        Path | None,
        typer.Option(
            help="Examples in one of TRL's formats, up to 50,000. Pairs train by DPO. "
            ""
            "By default, Python's own documentation."
        ),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps to train for.")] = 90,
    logdir: Annotated[Path, typer.Option(help="Where runs are kept.")] = Path("runs"),
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="TensorBoard's. By default, the first free from 6006."),
    ] = None,
    exit_when_done: Annotated[
        bool, typer.Option("--exit", help="Stop TensorBoard when training ends.")
    ] = False,
) -> None:
    """Fine-tune a small pretrained model with LoRA, and serve TensorBoard while it trains."""
    examples = read_examples(data) if data else None
    training = require("trl_lens.trainers.demo", extra="train", by="trl-lens demo")
    folder = logdir / f"demo-{time.strftime('%b%d_%H-%M-%S')}"
    logdir.mkdir(parents=True, exist_ok=True)
    address = _serve(logdir, port)
    print(f"Watch it train at {address}", flush=True)
    training.fine_tune(model, examples or training.python_documentation(), steps, folder)
    print(f"The run is in {folder}, with a report.html that needs no server.")
    if not exit_when_done:
        print(f"TensorBoard is still at {address}. Press Ctrl-C to stop.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            threading.Event().wait()


def _serve(logdir: Path, port: int | None) -> str:
    """Start TensorBoard on loopback, on a thread that ends with this process."""
    from tensorboard import program

    # It would log every request, in the middle of the progress bar.
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    board = program.TensorBoard()
    board.configure(logdir=str(logdir), host="127.0.0.1", port=port, load_fast="false")
    try:
        return f"{board.launch()}#trl_lens"
    except program.TensorBoardServerException as error:
        raise OSError(f"{error.msg}. Choose another with --port.") from None
