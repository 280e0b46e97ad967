"""Lets all of a step's measurements share one collective."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from trl_lens.ranks.group import Ranks

T = TypeVar("T")


class Pool:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._waiting: dict[str, list[tuple[Any, Callable[[list[Any]], None]]]] = defaultdict(list)

    def add(self, owner: str, share: T, combine: Callable[[list[T]], None]) -> None:
        """Have `combine` called with each rank's `share`: at once if alone, else when collected."""
        if self._ranks.size == 1:
            combine([share])
        else:
            self._waiting[owner].append((share, combine))

    def collect(self, topic: str, owner: str = "") -> list[tuple[str, Callable[[], None]]]:
        """Exchange what waits, or one owner's part, and return the calls that are due, by owner.

        What some rank failed to add is left out.
        """
        taken = {n: self._waiting.pop(n) for n in list(self._waiting) if owner in ("", n)}
        own = {name: [share for share, _ in entries] for name, entries in taken.items()}
        everyone = self._ranks.gather(own, topic, recurring=not owner)
        return [
            (name, partial(combine, list(shares)))
            for name, entries in taken.items()
            for (_, combine), *shares in zip(
                entries, *(each.get(name, ()) for each in everyone), strict=False
            )
        ]

    def flush(self, owner: str) -> None:
        """Combine one owner's shares now, at the price of a collective."""
        for _, call in self.collect(f"the shares of {owner}", owner):
            call()
