"""What the lens may spend: time, and memory for copies of the weights."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from time import perf_counter

from trl_lens.training.host_memory import free_host_bytes
from trl_lens.training.weights import Weights


class Job(Enum):
    """What the lens's time is booked to, apart from routine recording."""

    SURFACE = auto()
    CURVATURE = auto()
    OBJECTIVES = auto()
    TRACING = auto()
    PUBLISHING = auto()
    FIXED = auto()
    """Runs whatever the budget says, and leaves less of it for the others."""
    UNPACED = auto()
    """Runs whatever the budget says, and is not held against it."""
    CLOSING = auto()


# For work that sets its own pace: its share of the spare time, so that a cheap job cannot starve an
# expensive one, and a first guess at its cost in forward passes, which errs high.
_PACES = {
    Job.SURFACE: (0.55, 90),
    Job.CURVATURE: (0.2, 350),
    Job.OBJECTIVES: (0.1, 12),
    Job.TRACING: (0.08, 8),
    Job.PUBLISHING: (0.05, 2),
}
# The same work takes longer on a busy machine, or on a longer batch.
_CAUTION = 1.25
# By then, what the lens does once at the start no longer weighs much.
STEPS_BEFORE_JUDGING = 200


class TimeBudget:
    """Keeps the lens's time within a share of training's."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._steps = 0
        self._training_seconds = 0.0
        self._routine_seconds = 0.0
        self._booked = 0.0
        """To jobs, in this step."""
        self._spent: dict[Job, float] = defaultdict(float)
        self._last_cost: dict[Job, float] = {}
        self._pass_seconds: dict[Job, float] = {}

    def count_step(self, training_seconds: float, lens_seconds: float) -> float:
        """Returns how much of `lens_seconds` was routine recording."""
        routine, self._booked = max(lens_seconds - self._booked, 0.0), 0.0
        self._steps += 1
        self._training_seconds += training_seconds
        self._routine_seconds += routine
        return routine

    def expect(self, pass_seconds: float, *jobs: Job) -> None:
        """Say what one forward pass takes in these `jobs`, for a better first guess."""
        self._pass_seconds |= dict.fromkeys(jobs, pass_seconds)

    def allows(self, job: Job) -> bool:
        share, passes = _PACES[job]
        if not self._steps:
            return False
        spare = (
            self._share * self._training_seconds - self._routine_seconds - self._spent[Job.FIXED]
        )
        # A forward pass is at most half of a step.
        pass_seconds = self._pass_seconds.get(job, self._training_seconds / self._steps / 2)
        cost = self._last_cost.get(job, passes * pass_seconds)
        return self._spent[job] + _CAUTION * cost <= share * spare

    def overrun(self) -> str:
        """Why nothing is left for the paced jobs, if nothing is. A budget of 0 asks for that."""
        is_over = self._routine_seconds > self._share * self._training_seconds > 0
        if not is_over or self._steps < STEPS_BEFORE_JUDGING:
            return ""
        return (
            f"Routine recording adds {self._routine_seconds / self._training_seconds:.1%} to "
            f"training, over time_budget={self._share:g}, so what sets its own pace waits for the "
            "end. plot_frequency draws surfaces regardless."
        )

    @contextmanager
    def spending(self, job: Job) -> Iterator[None]:
        started = perf_counter()
        try:
            yield
        finally:
            self._last_cost[job] = perf_counter() - started
            self._spent[job] += self._last_cost[job]
            self._booked += self._last_cost[job]


class CopyBudget:
    """Hands out room on the host, in whole copies of each rank's trainable parameters.

    The ranks of a machine share its budget, and all go by the rank with the least room.
    """

    def __init__(self, budget_gib: float, weights: Weights) -> None:
        copy_gib = weights.local_size * weights.dtype.itemsize * weights.layout.neighbours / 2**30
        # Running out of host memory is the one failure that cannot be caught.
        free_gib = free_host_bytes() / 2**30
        everyone = weights.ranks.gather((copy_gib, free_gib), "the room for copies")
        self._copy_gib = max(copy for copy, _ in everyone)
        self._free_gib = min(free for _, free in everyone)
        self._budget_gib = budget_gib
        room_gib = min(budget_gib, self._free_gib / 2)
        self.free = int(room_gib / self._copy_gib) if self._copy_gib else 0

    def claim(self, least: int, most: int) -> int:
        """Take up to `most` copies, or none if there is no room for `least`."""
        claimed = min(most, self.free) if self.free >= least else 0
        self.free -= claimed
        return claimed

    def release(self, claimed: int) -> None:
        self.free += claimed

    @contextmanager
    def borrowing(self, least: int, most: int) -> Iterator[int]:
        claimed = self.claim(least, most)
        try:
            yield claimed
        finally:
            self.release(claimed)

    def shortage(self, copies: int) -> str:
        """Why `copies` do not fit."""
        limit = f"snapshot_budget_gib={self._budget_gib:g}"
        if self._free_gib / 2 < self._budget_gib:
            limit = f"half of the {self._free_gib:.3g} GiB of free host memory"
        return (
            f"{copies} more {'copy' if copies == 1 else 'copies'} of the trainable weights, at "
            f"{self._copy_gib:.3g} GiB each, would exceed {limit}"
        )
