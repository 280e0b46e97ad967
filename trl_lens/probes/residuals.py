"""What each block and branch adds to the residual stream, forward and backward."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_lens.anatomy.anatomy import Block
from trl_lens.anatomy.taps import BlockPass, Crossing
from trl_lens.numerics.tensors import to_host
from trl_lens.probes.probe import Step
from trl_lens.probes.weights import Weights
from trl_lens.schema.frames import MISSING, Floats
from trl_lens.schema.tables import RESIDUALS

_COLUMNS = (
    "write_ratio",
    "influence",
    "feature_reuse",
    "skip_share",
    "max_activation",
    "grad_norm",
)
# A median over ranks is taken from this many of each rank's quantiles.
_QUANTILES = 64


@dataclass
class _Pass:
    """One micro-batch's figures for `y = x + f(x)`."""

    awaits_gradient: bool
    largest: Tensor
    by_token: Tensor | None = None
    """(3, real tokens): norm(y - x) / norm(x), cos(x, y) and x . y / y . y."""
    backward: dict[str, Tensor] = field(default_factory=dict)
    """The inner products `yy`, `yx` and `xx` of the gradients at y and at x."""


class _Sums(NamedTuple):
    """One rank's figures for a branch."""

    largest: float
    tokens: int
    ratios: Floats
    """Each stands for an equal number of the tokens."""
    cosines: float
    reuses: float
    backward: dict[str, float]


class _Share(NamedTuple):
    rows: dict[tuple[str, str], _Sums]
    convolutional: dict[str, bool]
    """For each of the rank's blocks."""


class ResidualTally:
    """Pools the tokens of a step's micro-batches. docs/measurements.md has the definitions."""

    def __init__(self) -> None:
        self._passes: dict[Block, dict[str, list[_Pass]]] = defaultdict(lambda: defaultdict(list))

    def observe(self, seen: BlockPass) -> None:
        # A convolutional block has no attention or MLP to tell apart.
        for crossing in seen.crossings[:1] if seen.block.is_convolutional else seen.crossings:
            found = _forward(crossing, seen)
            _listen(crossing, found)
            self._passes[seen.block][crossing.branch].append(found)

    def share(self, step: Step, weights: Weights) -> _Share:
        blocks, rows = weights.anatomy.blocks, {}
        for block in blocks:
            for branch, passes in self._passes.get(block, {}).items():
                # A pass that had gradients enabled and never got one was not trained on.
                if trained := [one for one in passes if one.backward or not one.awaits_gradient]:
                    thin = weights.ranks.size > 1
                    rows[block.name, branch] = _summed(trained, step.backward.loss_scale, thin)
        return _Share(rows, {block.name: block.is_convolutional for block in blocks})

    def emit(self, step: Step, weights: Weights, shares: list[_Share]) -> None:
        blocks = {name: flag for share in shares for name, flag in share.convolutional.items()}
        rows = {
            key: _row([s.rows[key] for s in shares if key in s.rows], weights.census.batches)
            for key in dict.fromkeys(key for share in shares for key in share.rows)
        }
        if rows:
            columns = {
                column: np.array([row.get(column, MISSING) for row in rows.values()], np.float32)
                for column in _COLUMNS
            }
            names, branches = zip(*rows, strict=True)
            step.emit(RESIDUALS.at(step.number, block=names, branch=branches, **columns))
        whole = {name: rows.get((name, "block")) for name in blocks}
        branched = {name for name, branch in rows if branch != "block"}
        gaps = {
            ("residuals", "no training pass with gradients went through it"): [
                name for name, row in whole.items() if row is None
            ],
            ("residuals.write_ratio", "its output has another shape than its input"): [
                name for name, row in whole.items() if row and "write_ratio" not in row
            ],
            ("residuals.branch", "no addition to the stream could be told apart in it"): [
                name
                for name, convolutional in blocks.items()
                if whole[name] and name not in branched and not convolutional
            ],
            ("residuals.skip_share", "no gradient of its own came back through its input"): [
                name if branch == "block" else f"{name} ({branch})"
                for (name, branch), row in rows.items()
                if "write_ratio" in row and "skip_share" not in row
            ],
        }
        for (what, reason), places in gaps.items():
            step.gap_in(places, what, reason)


def _forward(crossing: Crossing, seen: BlockPass) -> _Pass:
    def tokens(stream: Tensor) -> Tensor:
        features_last = stream.movedim(1, -1) if seen.block.is_convolutional else stream
        return features_last.reshape(-1, features_last.shape[-1])

    y = tokens(crossing.after.value)
    real = None if seen.real_tokens is None else seen.real_tokens.flatten()
    largest = torch.maximum(y.amax(dim=1), -y.amin(dim=1))
    if real is not None:
        largest = largest.masked_fill(~real, 0)
    found = _Pass(crossing.after.gradient.expected, largest.max())
    if crossing.before.value.shape == crossing.after.value.shape:
        x = tokens(crossing.before.value)
        x_norm, y_norm, overlap = x.norm(dim=1), y.norm(dim=1), torch.linalg.vecdot(x, y)
        figures = [(y - x).norm(dim=1) / x_norm, overlap / (x_norm * y_norm), overlap / y_norm**2]
        # A token of all zeros has no direction.
        counted = (x_norm != 0) & (y_norm != 0)
        found.by_token = torch.stack(figures)[:, counted if real is None else counted & real]
    return found


def _listen(crossing: Crossing, found: _Pass) -> None:
    splits = crossing.before.gradient.expected and found.by_token is not None
    waiting: list[Tensor] = []

    def at_output(g_y: Tensor) -> None:
        found.backward["yy"] = _dot(g_y, g_y)
        if splits:
            waiting[:] = [g_y]

    def at_input(g_x: Tensor) -> None:
        if waiting:
            found.backward.update(yx=_dot(waiting.pop(), g_x), xx=_dot(g_x, g_x))

    crossing.after.gradient.listen(at_output)
    crossing.before.gradient.listen(at_input)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return torch.dot(first.reshape(-1), second.reshape(-1))


def _summed(passes: list[_Pass], loss_scale: float, thin: bool) -> _Sums:
    by_token = [one.by_token for one in passes if one.by_token is not None]
    products = [(name, value) for one in passes for name, value in one.backward.items()]
    largest, figures, *values = to_host(
        torch.stack([one.largest for one in passes]).max(),
        torch.cat(by_token, dim=1) if by_token else torch.empty(3, 0),
        *(value for _, value in products),
    )
    backward: dict[str, float] = defaultdict(float)
    for (name, _), value in zip(products, values, strict=True):
        backward[name] += float(value) / loss_scale**2
    ratios, tokens = figures[0], figures.shape[1]
    if thin and tokens > _QUANTILES:
        ratios = np.quantile(ratios, (np.arange(_QUANTILES, dtype=np.float32) + 0.5) / _QUANTILES)
    cosines, reuses = figures[1:].sum(axis=1, dtype=np.float64)
    return _Sums(float(largest), tokens, ratios, cosines, reuses, dict(backward))


def _row(ranks: list[_Sums], batches: int) -> dict[str, float]:
    yy, yx, xx = (
        float(np.mean([own.backward.get(name, 0) for own in ranks])) for name in ("yy", "yx", "xx")
    )
    row = {"max_activation": float(np.max([own.largest for own in ranks]))}
    if tokens := sum(own.tokens for own in ranks):
        row.update(
            write_ratio=_median([own for own in ranks if own.tokens]),
            influence=1 - sum(own.cosines for own in ranks) / tokens,
            feature_reuse=sum(own.reuses for own in ranks) / tokens,
        )
    if any(own.backward for own in ranks):
        # Each rank's loss is averaged with the others' only after its backward pass.
        row["grad_norm"] = (yy / batches) ** 0.5
    if xx != 0:
        row["skip_share"] = yx / xx
    return row


def _median(ranks: list[_Sums]) -> float:
    ratios = np.concatenate([own.ratios for own in ranks])
    counts = np.concatenate([np.full(len(o.ratios), o.tokens / len(o.ratios)) for o in ranks])
    order = ratios.argsort()
    middles = counts[order].cumsum() - counts[order] / 2
    median = np.interp(counts.sum() / 2, middles, ratios[order])
    return float(np.nan if np.isnan(ratios).any() else median)
