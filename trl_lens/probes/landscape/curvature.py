"""The sharpest and the flattest direction, and what kind of place the weights are in."""

from collections.abc import Iterator

from torch import Tensor

from trl_lens.numerics.lanczos import LEAST_BASIS, lanczos
from trl_lens.probes.budgets import Job
from trl_lens.probes.landscape.drawing import SurfaceSampler
from trl_lens.probes.landscape.hessian import Hessian
from trl_lens.probes.landscape.slope import Slope, check_slope
from trl_lens.probes.landscape.stability import UnknownEdgeError, edge_of
from trl_lens.probes.probe import Probe, ProbeContext, Request
from trl_lens.probes.replay import replaying
from trl_lens.schema.frames import Frame
from trl_lens.schema.tables import CURVATURE
from trl_lens.training.step import NotMeasuredError, Step

# Beside the basis: the product, and a scaled copy of the vector.
_WORKING_COPIES = 2
_LEAST_COPIES = LEAST_BASIS + _WORKING_COPIES
_MOST_PRODUCTS = 24
_MOST_PRODUCTS_FOR_EDGE = 12
# A change in the loss, as a share of it, over one unit of length, that counts as none.
_NEGLIGIBLE = 1e-3


class Curvature(Probe):
    name = CURVATURE.name
    runs_at_end = True

    def __init__(self, context: ProbeContext) -> None:
        context.require_3d()
        super().__init__(context)
        self._measured_at = 0

    def request(self, step: Step) -> Request | None:
        has_room = self.context.copies.free >= _LEAST_COPIES
        return Request(Job.CURVATURE, can_wait=True) if has_room else None

    def run(self, step: Step, job: Job) -> Iterator[Frame]:
        if self._measured_at == step.number:
            return
        copies = self.context.copies
        with (
            replaying(self.weights, step.batch.probe_replay, "curvature") as replay,
            copies.borrowing(_LEAST_COPIES, _MOST_PRODUCTS + _WORKING_COPIES) as room,
        ):
            if not room:
                raise NotMeasuredError(f"It needs room: {copies.shortage(_LEAST_COPIES)}.")
            hessian = Hessian(replay)
            slope = check_slope(replay)
            sampler = SurfaceSampler(replay, slope, step.number)
            basis = self.weights.empty(room - _WORKING_COPIES)
            try:
                edge = self._edge(step, hessian, basis)
            except UnknownEdgeError as reason:
                edge = {}
                yield step.gap("curvature.stability", str(reason))
            spectrum = lanczos(
                hessian.times, self.weights, basis, _MOST_PRODUCTS, _both_ends_settled
            )
            yield (
                CURVATURE.at(
                    step.number,
                    top=spectrum.top,
                    bottom=spectrum.bottom,
                    shape=shape_of(slope, spectrum.top, spectrum.bottom),
                    error=spectrum.error,
                    grad_norm=slope.grad_norm,
                    **edge,
                )
            )
            self._measured_at = step.number
            yield from sampler.curvature_plane(spectrum.vectors, (spectrum.top, spectrum.bottom))

    def _edge(self, step: Step, hessian: Hessian, basis: Tensor) -> dict[str, float]:
        rates = list(map(float, step.learning_rates))
        edge = edge_of(self.context.setup.optimizers, self.weights.parameters, rates)
        scaled = lanczos(
            lambda vector: hessian.scaled_times(vector, edge),
            self.weights,
            basis,
            _MOST_PRODUCTS_FOR_EDGE,
            lambda top, _, residual, __: residual <= 0.03 * abs(top),
        )
        return {"stability": scaled.top, "stability_limit": edge.limit}


def shape_of(slope: Slope, top: float, bottom: float) -> str:
    """`slope` while a step down the gradient would still gain; else by the curvature."""
    negligible = _NEGLIGIBLE * slope.scale
    length = min(1.0, slope.grad_norm / top) if top > 0 else 1.0
    if slope.grad_norm * length - max(top, 0.0) * length**2 / 2 > negligible:
        return "slope"
    if max(abs(top), abs(bottom)) / 2 <= negligible:
        return "flat"
    return "saddle" if bottom < -0.02 * abs(top) else "minimum"


def _both_ends_settled(top: float, bottom: float, top_error: float, bottom_error: float) -> bool:
    scale = max(abs(top), abs(bottom))
    # The bottom end is crowded, and a looser bound would accept one of its neighbours.
    return top_error <= 0.01 * scale and bottom_error <= max(0.01 * abs(bottom), 0.001 * scale)
