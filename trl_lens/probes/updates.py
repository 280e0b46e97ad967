"""How far, and which way, the optimiser really moved each parameter."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from trl_lens.anatomy.hooks import Hooks
from trl_lens.numerics.sketches import fold_each, sample
from trl_lens.numerics.tensors import joined, norms, to_host
from trl_lens.probes.probe import Probe, Step, Subject
from trl_lens.schema.frames import MISSING, Floats, is_missing
from trl_lens.schema.tables import OPTIMIZER, TOWERS, UPDATES

_Share = tuple[Floats, Floats, float | None]
"""One rank's part, for each name: (the norms of the update and the weight, the elements changed)
and the gradients' inner products. Then the norm of its clipped gradients, if they were seen."""


class Updates(Probe):
    """Compares a sample of the weights across the step, and folds of successive gradients.

    update_ratio      norm(w' - w) / norm(w)
    changed_share     the share of elements with w' != w
    direction_cosine  cos(g, g of the step before)
    clip_factor       norm(g) as the optimiser gets it / norm(g) after the backward pass
    """

    name = UPDATES.name

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._previous: dict[int, Tensor] = {}
        self._products: Floats = np.empty((3, 0))
        self._before: Tensor | None = None
        self._weight_norms = torch.empty(0)
        self._clipped_norm: Tensor | None = None
        self._hooks = Hooks()

    def measure(self, step: Step) -> None:
        previous, self._previous = self._previous, {}
        if not (step.sampled or step.next_is_sampled):
            return
        weights = self.weights
        gradients = weights.gradients()  # A loss scale cancels out of the cosines.
        folds = dict(zip(gradients, fold_each(list(gradients.values())), strict=True))
        if step.next_is_sampled:
            self._previous = folds
        if not step.sampled:
            return
        values = list(weights.counted_of(weights.values()).values())
        self._products = self._inner_products(folds, previous)
        self._before = joined([sample(value) for value in values], weights.dtype)
        self._weight_norms, self._clipped_norm = norms(values), None
        if opaque := weights.census.storage.opaque:
            step.gap("optimizer.clip_factor", opaque)
        else:
            self._hooks.before_update(self.subject.optimizer, self._measure_clipped)

    def after_step(self, step: Step) -> None:
        self._hooks.remove()
        before, self._before = self._before, None
        if before is None:
            return
        values = self.weights.counted_of(self.weights.values())
        samples = [sample(value) for value in values.values()]
        lengths = [len(each) for each in samples]
        moves = joined(samples, before.dtype).sub_(before)
        lengths_moved = norms(moves.split(lengths))
        # Once they are ones and zeros, the square of their norm counts them.
        counts = norms(moves.ne_(0).split(lengths)).square().round()
        moved, changed, weight_norms = to_host(lengths_moved, counts, self._weight_norms)
        sizes = np.array([value.numel() for value in values.values()])
        stands_for = sizes / np.maximum(lengths, 1)
        figures = np.array([moved * np.sqrt(stands_for), weight_norms, changed * stands_for])
        clipped = None if self._clipped_norm is None else float(self._clipped_norm)
        share: _Share = self.weights.spread(values, figures, 0), self._products, clipped
        self.pool(share, partial(self._combine, step))

    def unhook(self) -> None:
        self._hooks.remove()

    def _combine(self, step: Step, shares: list[_Share]) -> None:
        weights = self.weights
        figures = np.array([share[0] for share in shares], dtype=np.float64)
        update_norms, weight_norms = np.linalg.norm(figures[:, :2], axis=0).astype(np.float32)
        changed, sizes = figures[:, 2].sum(axis=0), np.array(weights.sizes)
        products = np.sum([share[1] for share in shares], axis=0)
        step.emit(
            UPDATES.at(
                step.number,
                parameter=weights.names,
                block=weights.blocks,
                update_ratio=_ratio(update_norms, weight_norms),
                changed_share=np.minimum(_ratio(changed, sizes), 1).astype(np.float32),
                direction_cosine=_cosine(products),
                update_norm=update_norms,
                weight_norm=weight_norms,
            )
        )
        gradient_norms = np.where(is_missing(step.grad_norms), 0, step.grad_norms)
        clipped = np.array([share[2] for share in shares if share[2] is not None])
        step.update_ratio = float(_ratio(_total(update_norms), _total(weight_norms)))
        step.emit(
            OPTIMIZER.at(
                step.number,
                update_norm=_total(update_norms),
                update_ratio=step.update_ratio,
                changed_share=min(changed.sum() / sizes.sum(), 1),
                direction_cosine=_cosine(products.sum(axis=1)),
                clip_factor=_ratio(_total(clipped), _total(gradient_norms))
                if clipped.size
                else None,
            )
        )
        self._emit_towers(step, gradient_norms, update_norms)
        if not weight_norms.all():
            step.gap("updates.update_ratio", "A weight of zero, as lora_B starts, has no ratio.")

    def _measure_clipped(self, *_: object) -> None:
        self._clipped_norm = norms(list(self.weights.gradients().values())).norm()

    def _inner_products(self, now: dict[int, Tensor], before: dict[int, Tensor]) -> Floats:
        """(3, names): now . before, now . now and before . before; 0 where one is absent."""
        both = [index for index in now if index in before]
        products = np.empty((3, 0))
        if both:
            a, b = (joined([folds[i] for i in both]).view(len(both), -1) for folds in (now, before))
            products = np.array(to_host(*map(torch.linalg.vecdot, (a, a, b), (b, a, b))))
        return self.weights.spread(both, products, 0)

    def _emit_towers(self, step: Step, gradient_norms: Floats, update_norms: Floats) -> None:
        if len({block.tower for block in self.weights.anatomy.blocks}) < 2:
            return
        towers = list(dict.fromkeys(self.weights.towers))
        members = np.array(towers)[:, None] == np.array(self.weights.towers)

        def shares(each: Floats) -> Floats:
            squares = np.where(members, np.square(each, dtype=np.float64), 0).sum(axis=1)
            return _ratio(squares, squares.sum())

        step.emit(
            TOWERS.at(
                step.number,
                tower=towers,
                grad_share=shares(gradient_norms),
                update_share=shares(update_norms),
            )
        )


def _total(each: Floats) -> Floats:
    return np.asarray(np.linalg.norm(each.astype(np.float64)))


def _ratio(numerator: Floats, denominator: Floats) -> Floats:
    return np.where(denominator == 0, MISSING, numerator / denominator)


def _cosine(products: Floats) -> Floats:
    return _ratio(products[0], np.sqrt(products[1]) * np.sqrt(products[2]))
