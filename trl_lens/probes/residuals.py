"""What each block and branch adds to the residual stream, forward and backward."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from trl_lens.anatomy.anatomy import Anatomy, Block
from trl_lens.anatomy.taps import BlockPass, Crossing
from trl_lens.numerics.tensors import to_host
from trl_lens.probes.probe import Step
from trl_lens.schema.frames import MISSING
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
    """One micro-batch's figures for `y = x + f(x)`."""

    awaits_gradient: bool
    largest: Tensor
    by_token: Tensor | None = None
    """(3, real tokens): norm(y - x) / norm(x), cos(x, y) and x . y / y . y."""
    backward: dict[str, Tensor] = field(default_factory=dict)
    """The inner products `yy`, `yx` and `xx` of the gradients at y and at x."""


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

    def emit(self, step: Step, anatomy: Anatomy) -> None:
        blocks = anatomy.blocks
        rows = {}
        for block in blocks:
            for branch, passes in self._passes.get(block, {}).items():
                # A pass that had gradients enabled and never got one was not trained on.
                if trained := [one for one in passes if one.backward or not one.awaits_gradient]:
                    rows[block.name, branch] = _pooled(trained, step.backward.loss_scale)
        if rows:
            columns = {
                column: np.array([row.get(column, MISSING) for row in rows.values()], np.float32)
                for column in _COLUMNS
            }
            names, branches = zip(*rows, strict=True)
            step.emit(RESIDUALS.at(step.number, block=names, branch=branches, **columns))
        whole = {block.name: rows.get((block.name, "block")) for block in blocks}
        branched = {name for name, branch in rows if branch != "block"}
        gaps = {
            ("residuals", "no training pass with gradients went through it"): [
                name for name, row in whole.items() if row is None
            ],
            ("residuals.write_ratio", "its output has another shape than its input"): [
                name for name, row in whole.items() if row and "write_ratio" not in row
            ],
            ("residuals.branch", "no addition to the stream could be told apart in it"): [
                block.name
                for block in blocks
                if whole[block.name] and block.name not in branched and not block.is_convolutional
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


def _pooled(passes: list[_Pass], loss_scale: float) -> dict[str, float]:
    def total(product: str) -> float:
        return sum(float(one.backward[product]) for one in passes if product in one.backward)

    row = {"max_activation": float(torch.stack([one.largest for one in passes]).max())}
    by_token = [one.by_token for one in passes if one.by_token is not None]
    if by_token and (figures := to_host(torch.cat(by_token, dim=1))[0]).size:
        ratios, cosines, reuses = figures.astype(np.float64)
        row.update(
            write_ratio=np.median(ratios), influence=1 - cosines.mean(), feature_reuse=reuses.mean()
        )
    if any(one.backward for one in passes):
        row["grad_norm"] = total("yy") ** 0.5 / loss_scale
    if total("xx") != 0:
        row["skip_share"] = total("yx") / total("xx")
    return row
