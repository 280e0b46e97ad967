"""Hooks that only look: they return nothing, raise nothing, and come off together."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Hooks:
    """A set of hooks. The first error silences them all, and waits in `error`."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.seconds = 0.0
        """The time spent inside the hooks."""
        self._handles: list[RemovableHandle] = []

    def before(
        self, module: nn.Module, look: Callable[[nn.Module, Arguments, Keywords], None]
    ) -> None:
        self._handles.append(module.register_forward_pre_hook(_Hook(self, look), with_kwargs=True))

    def after(self, module: nn.Module, look: Callable[[nn.Module, Arguments, Any], None]) -> None:
        """Called even if the forward pass raised, or another hook did. The output is then None."""
        hook = _Hook(self, look, despite_error=True)
        self._handles.append(module.register_forward_hook(hook, always_call=True))

    def on_gradient(self, source: Any, look: Callable[..., None]) -> None:
        """Watch a tensor's gradient, or those that a node of the autograd graph passes on."""
        self._handles.append(source.register_hook(_Hook(self, look)))

    def before_update(self, optimizer: Optimizer, look: Callable[..., None]) -> None:
        self._handles.append(optimizer.register_step_pre_hook(_Hook(self, look)))

    def contain(self, look: Callable[..., None], *arguments: Any) -> None:
        started = time.perf_counter()
        try:
            look(*arguments)
        except Exception as error:
            self.error = self.error or error
        self.seconds += time.perf_counter() - started

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()


class _Hook:
    __torch_unserializable__ = True  # Tells torch not to warn when a hooked tensor is saved.

    def __init__(
        self, hooks: Hooks, look: Callable[..., None], despite_error: bool = False
    ) -> None:
        self._hooks, self._look, self._despite_error = hooks, look, despite_error

    def __call__(self, *arguments: Any) -> None:
        # Looking at a pass that is being compiled would change the compiled graph.
        if torch.compiler.is_compiling():
            return
        if self._despite_error or self._hooks.error is None:
            self._hooks.contain(self._look, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is copied or pickled during a sampled step takes no live hook with it."""
        return functools.partial, (ignore,)


def ignore(*_: object) -> None:
    """What a hook becomes in a copy of the model."""
