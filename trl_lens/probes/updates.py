"""How far, and which way, the optimiser really moved each parameter."""

import numpy as np
import torch
from torch import Tensor

from trl_lens.anatomy.hooks import Hooks
from trl_lens.numerics.sketches import fold, sample
from trl_lens.numerics.tensors import joined, norms, to_host, wide
from trl_lens.probes.probe import Probe, Step, Subject
from trl_lens.schema.frames import MISSING, Floats, is_missing
from trl_lens.schema.tables import OPTIMIZER, TOWERS, UPDATES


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
        self._products = np.empty((3, 0), dtype=np.float32)
        self._before: list[Tensor] = []
        self._weight_norms = torch.empty(0)
        self._clipped_norm = torch.tensor(MISSING)
        self._hooks = Hooks()

    def after_backward(self, step: Step) -> None:
        previous, self._previous = self._previous, {}
        if not (step.sampled or step.next_is_sampled):
            return
        folds = {
            index: fold(gradient) / step.backward.gradient_scale
            for index, gradient in self.weights.gradients().items()
        }
        if step.next_is_sampled:
            self._previous = folds
        if step.sampled:
            self._products = self._inner_products(folds, previous)
            self._before = [sample(parameter).clone() for parameter in self.weights.parameters]
            self._weight_norms = norms([p.detach() for p in self.weights.parameters])
            self._clipped_norm = torch.tensor(MISSING)
            self._hooks.before_update(self.subject.optimizer, self._measure_clipped)

    def after_step(self, step: Step) -> None:
        self._hooks.remove()
        before, self._before = self._before, []
        if not before:
            return
        weights = self.weights
        moves = [
            sample(parameter).to(wide(old.dtype)) - old
            for parameter, old in zip(weights.parameters, before, strict=True)
        ]
        counts = joined([torch.count_nonzero(move) for move in moves])
        sampled_norms, changed, weight_norms, clipped_norm = to_host(
            norms(moves), counts, self._weight_norms, self._clipped_norm
        )
        sizes, sampled = np.array(weights.sizes), np.maximum([len(move) for move in moves], 1)
        update_norms = (sampled_norms * np.sqrt(sizes / sampled)).astype(np.float32)
        step.emit(
            UPDATES.at(
                step.number,
                parameter=weights.names,
                block=weights.blocks,
                update_ratio=_ratio(update_norms, weight_norms),
                changed_share=(changed / sampled).astype(np.float32),
                direction_cosine=_cosine(self._products),
                update_norm=update_norms,
                weight_norm=weight_norms,
            )
        )
        gradient_norms = np.where(is_missing(step.grad_norms), 0, step.grad_norms)
        step.update_ratio = float(_ratio(_total(update_norms), _total(weight_norms)))
        step.emit(
            OPTIMIZER.at(
                step.number,
                update_norm=_total(update_norms),
                update_ratio=step.update_ratio,
                changed_share=np.average(changed / sampled, weights=sizes),
                direction_cosine=_cosine(self._products.sum(axis=1)),
                clip_factor=_ratio(clipped_norm, _total(gradient_norms)),
            )
        )
        self._emit_towers(step, gradient_norms, update_norms)
        if not weight_norms.all():
            step.gap("updates.update_ratio", "A weight of zero, as lora_B starts, has no ratio.")

    def unhook(self) -> None:
        self._hooks.remove()

    def _measure_clipped(self, *_: object) -> None:
        self._clipped_norm = norms(list(self.weights.gradients().values())).norm()

    def _inner_products(self, now: dict[int, Tensor], before: dict[int, Tensor]) -> Floats:
        """(3, parameters): now . before, now . now and before . before; 0 where one is absent."""
        products = np.zeros((3, len(self.weights.names)), dtype=np.float32)
        if both := [index for index in now if index in before]:
            a, b = (joined([folds[i] for i in both]).view(len(both), -1) for folds in (now, before))
            products[:, both] = to_host((a * b).sum(1), (a * a).sum(1), (b * b).sum(1))
        return products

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
