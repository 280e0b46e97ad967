"""What each block and branch adds to the residual stream, forward and backward."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from trl_lens.anatomy.anatomy import Block
from trl_lens.anatomy.taps import BlockPass, Crossing, Tap
from trl_lens.numerics.stream import Change, changes
from trl_lens.numerics.tensors import host_copies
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


@dataclass
class _Pass:
    """One micro-batch's figures for `y = x + f(x)`, on the device."""

    awaits_gradient: bool
    largest: Tensor
    change: Tensor | None
    backward: dict[str, Tensor] = field(default_factory=dict)
    """The inner products `yy`, `yx` and `xx` of the gradients at y and at x."""


class _Sums(NamedTuple):
    """One rank's figures for a branch."""

    largest: float
    change: Change | None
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
        crossings = seen.crossings[:1] if seen.block.is_convolutional else seen.crossings
        for crossing, found in zip(crossings, _forward(crossings, seen), strict=True):
            _listen(crossing, found)
            self._passes[seen.block][crossing.branch].append(found)

    def share(self, step: Step, weights: Weights) -> _Share:
        blocks = weights.anatomy.blocks
        # A pass that had gradients enabled and never got one was not trained on.
        trained = {
            (block.name, branch): [one for one in passes if one.backward or not one.awaits_gradient]
            for block in blocks
            for branch, passes in self._passes.get(block, {}).items()
        }
        on_host = host_copies(
            part
            for passes in trained.values()
            for one in passes
            for part in (one.largest, one.change, *one.backward.values())
        )
        scale = step.backward.loss_scale
        rows = {key: _summed(passes, on_host, scale) for key, passes in trained.items() if passes}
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


def _forward(crossings: list[Crossing], seen: BlockPass) -> list[_Pass]:
    """All of a block's at once, since they share their ends and a launch is dear."""
    real = None if seen.real_tokens is None else seen.real_tokens.flatten()

    @cache
    def tokens(tap: Tap) -> Tensor:
        features_last = tap.value.movedim(1, -1) if seen.block.is_convolutional else tap.value
        return features_last.reshape(-1, features_last.shape[-1])

    @cache
    def lengths(tap: Tap) -> Tensor:
        return cast(Tensor, tokens(tap).norm(dim=1))

    @cache
    def largest(tap: Tap) -> Tensor:
        each = torch.maximum(tokens(tap).amax(dim=1), -tokens(tap).amin(dim=1))
        return (each if real is None else each.where(real, 0)).max()

    ends = [(c.before, c.after) for c in crossings if c.before.value.shape == c.after.value.shape]
    found = {}
    if ends:
        sides = [(lengths(x), lengths(y), (tokens(y) - tokens(x)).norm(dim=1)) for x, y in ends]
        x, y, written = map(torch.stack, zip(*sides, strict=True))
        found = dict(zip(ends, changes(x, y, written, real), strict=True))
    return [
        _Pass(c.after.gradient.expected, largest(c.after), found.get((c.before, c.after)))
        for c in crossings
    ]


def _listen(crossing: Crossing, found: _Pass) -> None:
    splits = crossing.before.gradient.expected and found.change is not None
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


def _summed(passes: list[_Pass], on_host: Mapping[Tensor, Floats], loss_scale: float) -> _Sums:
    backward: dict[str, float] = defaultdict(float)
    for one in passes:
        for name, product in one.backward.items():
            backward[name] += float(on_host[product]) / loss_scale**2
    return _Sums(
        float(np.max([on_host[one.largest] for one in passes])),
        Change.merged([Change.of(on_host[one.change]) for one in passes if one.change is not None]),
        dict(backward),
    )


def _row(ranks: list[_Sums], batches: int) -> dict[str, float]:
    yy, yx, xx = (
        sum(own.backward.get(name, 0) for own in ranks) / len(ranks) for name in ("yy", "yx", "xx")
    )
    row = {"max_activation": float(np.max([own.largest for own in ranks]))}
    if change := Change.merged([own.change for own in ranks if own.change]):
        row.update(
            write_ratio=change.median_ratio,
            influence=change.influence / change.tokens,
            feature_reuse=change.reuse / change.tokens,
        )
    if any(own.backward for own in ranks):
        # Each rank's loss is averaged with the others' only after its backward pass.
        row["grad_norm"] = (yy / batches) ** 0.5
    if xx != 0:
        row["skip_share"] = yx / xx
    return row
