"""The host memory that the lens may spend on copies of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from trl_lens.training.host_memory import free_host_bytes
from trl_lens.training.weights import Weights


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
