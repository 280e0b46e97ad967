"""How much of the batch that the lens chose it uses for surfaces and curvature."""

from collections.abc import Callable, Iterator

import torch

from trl_lens.probes.time_budget import TimeBudget
from trl_lens.ranks.group import Ranks
from trl_lens.schema.frames import Frame
from trl_lens.settings import Settings
from trl_lens.training.step import AbandonedError, NotMeasuredError, Replay, Step

_FORWARD_SHARE_OF_STEP = 1 / 3
_SMALLEST_SHARE = 1 / 64


class ProbeBatch:
    """The share is chosen once, so that a run's surfaces compare."""

    def __init__(self, settings: Settings, time: TimeBudget, ranks: Ranks) -> None:
        self._time, self._ranks = time, ranks
        self._share: float | None = 1.0 if settings.plot_frequency else None

    def fit(self, step: Step, pass_seconds: float) -> None:
        """Choose the share at which a forward pass takes so long. All ranks must call this."""
        if self._share is None:
            batches = max(len(step.batch.micro_batches), 1)
            whole = _FORWARD_SHARE_OF_STEP * self._time.step_seconds / batches
            own = max(pass_seconds / whole, _SMALLEST_SHARE) if whole else 1.0
            self._share = min(1.0, *self._ranks.gather(own, "the probe batch"))

    def trying(
        self, step: Step, work: Callable[[Replay | str], Iterator[Frame]]
    ) -> Iterator[Frame]:
        """Do `work` again on half as much if memory runs out, or on all if a part will not do."""
        part = step.batch.part_of_probe
        while True:
            share = (self._share or 1.0) if part else 1.0
            try:
                yield from work(part(share) if part and share < 1 else step.batch.probe_replay)
                return
            except (NotMeasuredError, AbandonedError):
                raise
            except Exception as error:
                # The other ranks are somewhere else by now.
                if not part or self._ranks.size > 1:
                    raise
                if isinstance(error, torch.OutOfMemoryError) and share > _SMALLEST_SHARE:
                    self._share = share / 2
                elif share < 1 and not isinstance(error, torch.OutOfMemoryError):
                    self._share, part = 1.0, None
                else:
                    raise
