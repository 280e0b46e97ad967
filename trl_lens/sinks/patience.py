"""Calls that may never return."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

SECONDS = 30.0


def patiently(call: Callable[..., object], /, *arguments: object, **keywords: object) -> None:
    """Wait for `call`, so that its order is kept, but for no more than `SECONDS`.

    An executor would not do: Python waits for its threads at exit.
    """
    outcome: Future[object] = Future()

    def work() -> None:
        try:
            outcome.set_result(call(*arguments, **keywords))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="trl_lens", daemon=True).start()
    if wait([outcome], SECONDS).not_done:
        raise TimeoutError(f"there was no answer in {SECONDS:g} s")
    outcome.result()
