"""How the residual stream changes between two places, without a wait for the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from trl_lens.schema.frames import Floats

_QUANTILES = 65
"""An odd number, so that one of them is the median."""


@dataclass(frozen=True)
class Change:
    """What some tokens show of `y = x + f(x)`."""

    tokens: int
    influence: float
    """The sum of `1 - cos(x, y)`."""
    reuse: float
    """The sum of `x . y / y . y`."""
    ratios: Floats
    """Of `norm(y - x) / norm(x)`, in order. Each stands for an equal number of the tokens."""

    @classmethod
    def of(cls, row: Floats) -> Self:
        """From a row of `changes`."""
        tokens, influence, reuse, unordered = row[:4].tolist()
        ratios = row[4 : 4 + int(tokens)]
        return cls(int(tokens), influence, reuse, ratios * np.nan if unordered else ratios)

    @classmethod
    def merged(cls, parts: Sequence[Self]) -> Self | None:
        """Of all their tokens, if there are any, and no larger than one of them can be."""
        parts = [part for part in parts if part.tokens]
        if len(parts) < 2:
            return next(iter(parts), None)
        ratios = np.concatenate([part.ratios for part in parts])
        counts = np.concatenate([np.full(len(p.ratios), p.tokens / len(p.ratios)) for p in parts])
        tokens, order = sum(part.tokens for part in parts), ratios.argsort()
        kept = min(tokens, _QUANTILES)
        middles = counts[order].cumsum() - counts[order] / 2
        quantiles = np.interp(np.arange(0.5, kept) * tokens / kept, middles, ratios[order])
        return cls(
            tokens,
            sum(part.influence for part in parts),
            sum(part.reuse for part in parts),
            (quantiles * np.nan if np.isnan(ratios).any() else quantiles).astype(np.float32),
        )

    @property
    def median_ratio(self) -> float:
        """Exact for one pass, or for passes of few tokens."""
        return float(np.median(self.ratios))


def changes(x: Tensor, y: Tensor, written: Tensor, real: Tensor | None) -> Tensor:
    """A row for each `Change`, from the (changes, tokens) norms of `x`, `y` and `y - x`.

    The angles follow from these three sides, which spares a pass over the stream, and is more
    exact than a cosine where they are small.
    """
    stretch = y - x
    influence = ((written - stretch) / x * ((written + stretch) / y) / 2).clamp(0, 2)
    ratios = written / x
    # A token of all zeros has no direction.
    counted = (x != 0) & (y != 0) if real is None else (x != 0) & (y != 0) & real
    by_token = torch.stack(
        [counted.to(x), influence, (1 - influence) * x / y, ratios.isnan().to(x)]
    )
    sums = by_token.where(counted, 0).sum(dim=-1).T
    ordered, tokens = ratios.where(counted, torch.nan).sort().values, sums[:, :1]
    middles = torch.arange(0.5, _QUANTILES, device=x.device)
    places = middles * tokens.clamp(min=_QUANTILES) / _QUANTILES - 0.5
    around = torch.cat([places.floor(), places.ceil()], dim=1).long().clamp(max=x.shape[1] - 1)
    return torch.cat([sums, ordered.gather(1, around).view(len(x), 2, -1).mean(dim=1)], dim=1)
