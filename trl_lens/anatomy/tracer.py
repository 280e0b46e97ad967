"""Watches the training passes of one step, block by block."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trl_lens.anatomy.anatomy import Anatomy, Block, is_attention
from trl_lens.anatomy.attention import AttentionWatch
from trl_lens.anatomy.branches import ADDITIONS, BranchWatch
from trl_lens.anatomy.experts import experts_of
from trl_lens.anatomy.hooks import Arguments, Hooks, Keywords
from trl_lens.anatomy.padding import Padding
from trl_lens.anatomy.taps import BlockPass

# Torch 2.11 cannot look inside `nn.MultiheadAttention`, whose kernel then counts as opaque.
_redispatch = getattr(torch.overrides, "redispatch_function", None)


class Tracer:
    """Hands each training pass through a block to `observe`, between `attach` and `detach`.

    Passes without gradients (reference, generation, evaluation) and those that recompute a
    checkpointed block do not count.
    """

    def __init__(self, anatomy: Anatomy, observe: Callable[[BlockPass], None]) -> None:
        self._blocks = {block.module: block for block in anatomy.blocks}
        self._observe = observe
        self._padding = Padding(anatomy)
        inner = [module for block in self._blocks for module in list(block.modules())[1:]]
        self._attentions = [module for module in inner if is_attention(module)]
        self._experts = [experts for block in self._blocks if (experts := experts_of(block))]
        self._hooks = Hooks()
        self._watch: _BlockWatch | None = None
        self._mode = ExitStack()
        self._traced: set[Block] = set()

    def attach(self) -> Hooks:
        hooks = self._hooks = Hooks()
        self._traced.clear()
        self._padding.attach(hooks)
        for module in self._blocks:
            hooks.before(module, self._enter)
            hooks.after(module, self._leave)
        for module in self._attentions:
            hooks.after(module, self._leave_attention)
        for module in self._experts:
            hooks.before(module, self._enter_experts)
        return hooks

    def detach(self) -> None:
        self._hooks.remove()
        self._padding.forget()
        self._stop_watching()

    def _enter(self, module: nn.Module, arguments: Arguments, keywords: Keywords) -> None:
        block = self._blocks[module]
        stream = _first_tensor([*arguments, *keywords.values()])
        in_backward = torch._C._current_graph_task_id() != -1
        # Reentrant checkpointing is the exception: only its second pass has gradients.
        recomputing = in_backward and block in self._traced
        if stream is None or self._watch or recomputing:
            return
        if not torch.is_grad_enabled():
            if module.training:
                self._padding.remember(block, stream)
            return
        if not in_backward:
            self._traced.add(block)
        real_tokens = self._padding.real_tokens(block, stream)
        self._watch = _BlockWatch(block, stream, real_tokens, self._hooks)
        self._mode.enter_context(self._watch)

    def _leave(self, module: nn.Module, arguments: Arguments, output: Any) -> None:
        watch = self._watch
        if watch is None or watch.block.module is not module:
            return
        self._stop_watching()
        stream = _first_tensor(output)
        if stream is not None and self._hooks.error is None:
            crossings = watch.branches.crossings(stream)
            seen = BlockPass(
                watch.block, watch.real_tokens, crossings, watch.attention.calls, watch.routes
            )
            with torch.no_grad(), torch.autocast(stream.device.type, enabled=False):
                self._observe(seen)

    def _leave_attention(self, module: nn.Module, arguments: Arguments, output: Any) -> None:
        if self._watch and (tensor := _first_tensor(output)) is not None:
            self._watch.branches.mark_attention(tensor)

    def _enter_experts(self, module: nn.Module, arguments: Arguments, keywords: Keywords) -> None:
        if self._watch:
            given = [item for item in (*arguments, *keywords.values()) if isinstance(item, Tensor)]
            self._watch.routes += [tensor for tensor in given if not tensor.is_floating_point()][:1]

    def _stop_watching(self) -> None:
        self._watch = None
        self._mode.close()


class _BlockWatch(TorchFunctionMode):
    """Sees every operation inside one block, and runs it unchanged."""

    def __init__(
        self, block: Block, stream: Tensor, real_tokens: Tensor | None, hooks: Hooks
    ) -> None:
        super().__init__()
        self.block = block
        self.real_tokens = real_tokens
        self.branches = BranchWatch(stream, hooks)
        self.attention = AttentionWatch(hooks)
        self.routes: list[Tensor] = []
        self._hooks = hooks

    def __torch_function__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        keywords = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__" or self._hooks.error or torch.compiler.is_compiling():
            return func(*args, **keywords)
        if name == "multi_head_attention_forward" and _redispatch:
            with self:  # One operation to torch, with the attention inside it.
                return _redispatch(func, types, args, keywords)
        if name in ADDITIONS:
            self._hooks.contain(self.branches.before_addition, args)
        result = func(*args, **keywords)
        self._hooks.contain(self._after_operation, name, args, keywords, result)
        return result

    def _after_operation(self, name: str, args: Arguments, keywords: Keywords, result: Any) -> None:
        attends = self.attention.is_output(name, args, keywords, result)
        self.branches.after_operation(name, (*args, *keywords.values()), result, attends)


def _first_tensor(values: object) -> Tensor | None:
    items = values if isinstance(values, list | tuple) else [values]
    return next((i for i in items if isinstance(i, Tensor) and i.is_floating_point()), None)
