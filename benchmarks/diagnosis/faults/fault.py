"""A fault, and the parts of a model that faults are put into."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from benchmarks.diagnosis.workload import HEADS, WIDTH, Workload

LATER = 18
"""The step at which a fault begins that is not there from the start."""


@dataclass(frozen=True)
class Site:
    """A block and a head of a workload's model."""

    run: Workload
    depth: int
    head: int

    @property
    def name(self) -> str:
        return self.run.anatomy.blocks[self.depth].name

    @property
    def block(self) -> Any:
        return self.run.anatomy.blocks[self.depth].module

    @property
    def columns(self) -> slice:
        """The head's part of the stream."""
        return slice(self.head * WIDTH // HEADS, (self.head + 1) * WIDTH // HEADS)

    def part(self, *names: str) -> Any:
        """The block's first module that has one of `names`."""
        modules = {
            name.rpartition(".")[2]: m for name, m in reversed([*self.block.named_modules()])
        }
        return next(modules[name] for name in names if name in modules)

    def alter(self, module: nn.Module, change: Callable[[Tensor], Tensor], since: int = 1) -> None:
        """Change a module's output from a step on."""

        def hook(_: nn.Module, __: Any, output: Any) -> Any:
            if self.run.step < since:
                return output
            return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

        module.register_forward_hook(hook)


def with_gradient_times(factor: float | Tensor) -> Callable[[Tensor], Tensor]:
    """Leaves a value as it is, and scales the gradient that comes back through it."""
    return lambda value: value.detach() + (value - value.detach()) * factor


@dataclass(frozen=True)
class Fault:
    name: str
    rule: str
    inject: Callable[[Site], Path | None]
    """Returns a checkpoint, if training is to resume from one."""
    onset: int
    place: Literal["block", "head"] | None
    options: dict[str, Any]
    """For the workload. Without `inject`, they make the fault's healthy twin."""

    def workload(self, folder: Path, family: str, seed: int = 0) -> Workload:
        usual: dict[str, Any] = {"steps": 6 if self.onset == 1 else self.onset + 12, "rate": 5e-3}
        return Workload(folder, family, seed=seed, **usual | copy.deepcopy(self.options))

    @property
    def needs_experts(self) -> bool:
        return self.name.startswith("router")


def fault(
    rule: str, *, onset: int = 1, place: Literal["block", "head"] | None = None, **options: Any
) -> Callable[[Callable[[Site], Path | None]], Fault]:
    return lambda inject: Fault(inject.__name__, rule, inject, onset, place, options)
