"""Steps that have become much slower, for the same work.

Seven steps running took 3 times as long as usual for their tokens, and lost 1.5 s in all. Look for
another job on the device, or a slow data source.
"""

import numpy as np

from trl_lens.diagnosis.finding import Finding, NotCheckedError, Severity
from trl_lens.diagnosis.history import History
from trl_lens.diagnosis.stretches import onset
from trl_lens.schema.tables import MACHINE

_SLOW_STEPS, _PAST_STEPS = 7, 10
# A shared machine halves a run's speed now and then.
_SLOWDOWN = 3.0
# Steps of a few milliseconds are at the mercy of the operating system.
_LEAST_SECONDS_LOST = 1.5


def judge(history: History) -> Finding | None:
    frame = history.recent(MACHINE)
    if len(frame.steps) < _SLOW_STEPS + _PAST_STEPS:
        raise NotCheckedError(f"It needs {_SLOW_STEPS + _PAST_STEPS} steps.")
    seconds, tokens = frame.column("step_seconds")[:, 0], frame.column("tokens")[:, 0]
    usual = float(np.median(seconds[:-_SLOW_STEPS]))
    if seconds[-_SLOW_STEPS:].min() < _SLOWDOWN * usual:
        return None
    # Longer batches, as in a curriculum or with growing completions, rightly take longer.
    work = np.nan_to_num(tokens / np.median(tokens[:-_SLOW_STEPS]), nan=1.0).clip(min=1)
    slow = seconds > _SLOWDOWN * usual * work
    since = onset(frame.steps, slow)
    lost = (seconds - usual)[frame.steps >= since].sum()
    if not slow[-_SLOW_STEPS:].all() or lost < _LEAST_SECONDS_LOST:
        return None
    now = float(np.median(seconds[-_SLOW_STEPS:]))
    return Finding(
        Severity.WARNING,
        since,
        f"Steps have become {now / usual:.1f} times slower.",
        f"One takes {now:.3g} s, and took {usual:.3g} s. The batches' size does not explain it.",
        "Look for another job on the device, throttling, swapping, recompilation or a slow data "
        "source; dataloader_num_workers may help with the last.",
    )
