"""The trainable parameters, as one long vector."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from trl_lens.anatomy.anatomy import Anatomy
from trl_lens.numerics.tensors import norms, wide
from trl_lens.schema.frames import MISSING, Floats, Frame
from trl_lens.schema.tables import PARAMETERS

Direction = Sequence[Tensor]
"""A vector in the space of the weights: a tensor for each parameter, on any device."""


class Weights:
    """Parameters with their names and places. Copies of them are flat vectors on the host."""

    def __init__(self, anatomy: Anatomy, parameters: dict[str, nn.Parameter]) -> None:
        self.anatomy = anatomy
        self.parameters = list(parameters.values())
        self.names = tuple(parameters)
        self.blocks = tuple(map(anatomy.block_of, self.names))
        self.towers = tuple(map(anatomy.tower_of, self.names))
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.size = sum(self.sizes)
        dtypes = {wide(parameter.dtype) for parameter in self.parameters}
        self.dtype = torch.float64 if torch.float64 in dtypes else torch.float32

    def gradients(self) -> dict[int, Tensor]:
        """The gradients that exist, by their parameter's index."""
        found = enumerate(parameter.grad for parameter in self.parameters)
        return {i: g.to_dense() if g.is_sparse else g for i, g in found if g is not None}

    def spread(self, indices: Iterable[int], values: Floats) -> Floats:
        """A value for each parameter: `values` at `indices`, and no value elsewhere."""
        spread = np.full(len(self.names), MISSING, dtype=np.float32)
        spread[list(indices)] = values
        return spread

    def norm(self) -> float:
        return float(norms([parameter.detach() for parameter in self.parameters]).norm())

    def empty(self, *leading: int) -> Tensor:
        return torch.empty(*leading, self.size, dtype=self.dtype, device="cpu")

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of `flat` in the parameters' shapes."""
        pieces = zip(flat.split(self.sizes), self.parameters, strict=True)
        return [piece.view(parameter.shape) for piece, parameter in pieces]

    def flatten(self, direction: Direction) -> Tensor:
        flat = self.empty()
        for piece, tensor in zip(self.split(flat), direction, strict=True):
            piece.copy_(tensor.detach())
        return flat

    def describe(self, step: int) -> Frame:
        return PARAMETERS.at(
            step,
            parameter=self.names,
            block=self.blocks,
            tower=self.towers,
            kind=[self.anatomy.kind_of(name) for name in self.names],
            size=self.sizes,
        )
