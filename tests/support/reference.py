"""Slow, plain recomputations of the activation figures, which share no code with the product.

Where the product follows tensors through any model, these are told each family's layout.
"""

import sys
from collections import defaultdict
from itertools import pairwise

import numpy as np
import torch

# The modules whose input is the stream before each branch after the first.
_PRE_NORM = {
    "LlamaDecoderLayer": ["post_attention_layernorm"],
    "Qwen3DecoderLayer": ["post_attention_layernorm"],
    "Qwen3MoeDecoderLayer": ["post_attention_layernorm"],
    "GptOssDecoderLayer": ["post_attention_layernorm"],
    "Phi3DecoderLayer": ["post_attention_layernorm"],
    "Gemma2DecoderLayer": ["pre_feedforward_layernorm"],
    "GPT2Block": ["ln_2"],
    "ViTLayer": ["layernorm_after"],
    "CLIPEncoderLayer": ["layer_norm2"],
    "WhisperEncoderLayer": ["final_layer_norm"],
    "WhisperDecoderLayer": ["encoder_attn_layer_norm", "final_layer_norm"],
}
BLOCK_CLASSES = {*_PRE_NORM, "T5Block", "BertLayer", "GPTNeoXLayer", "ResNetBasicLayer", "Residual"}


def blocks_of(model):
    named = model.named_modules()
    plain = ((name.removeprefix("base_model.model."), module) for name, module in named)
    return {name: module for name, module in plain if type(module).__name__ in BLOCK_CLASSES}


def real_tokens(block_name, batch, shape):
    if ".decoder." in f".{block_name}":
        return batch["labels"] != -100
    if "attention_mask" in batch and "vision" not in block_name:
        return batch["attention_mask"] == 1
    return torch.ones(shape, dtype=torch.bool)


class _Streams:
    """Keeps every module's input and output, with their gradients."""

    def __init__(self, block):
        self.seen = {}
        for name, module in block.named_modules():
            module.register_forward_hook(lambda _, a, out, name=name: self._keep(name, a, out))
        if type(block).__name__ == "GPTNeoXLayer":
            # A copy for each branch, whose gradient is then that branch's alone.
            for norm in (block.input_layernorm, block.post_attention_layernorm):
                norm.register_forward_pre_hook(lambda _, arguments: arguments[0].clone())

    def _keep(self, name, arguments, output):
        ends = (
            arguments[0] if arguments else None,
            output[0] if isinstance(output, tuple) else output,
        )
        for tensor in ends:
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                tensor.retain_grad()
        self.seen[name] = ends

    def crossings(self, block):
        """Each branch's x, y, gradient at x and gradient at y."""
        kind, seen = type(block).__name__, self.seen
        x, y = seen[""]
        pairs = {"block": (x, y)}
        if kind == "BertLayer":
            first_sum, normed = seen["attention.output.LayerNorm"]
            pairs |= {"attention": (x, first_sum), "mlp": (normed, seen["output.LayerNorm"][0])}
        elif kind == "Residual":
            pairs["mlp"] = (x, y)
        elif kind in _PRE_NORM or kind == "T5Block":
            names = _PRE_NORM.get(kind) or [f"layer.{i}" for i in range(1, len(block.layer))]
            points = [x, *(seen[name][0] for name in names), y]
            branches = [*["attention", "cross_attention"][: len(names)], "mlp"]
            pairs |= dict(zip(branches, pairwise(points), strict=True))
        found = {branch: (a, b, a.grad, b.grad) for branch, (a, b) in pairs.items()}
        if kind == "GPTNeoXLayer":
            for branch, entry, exit in (
                ("attention", "input_layernorm", "post_attention_dropout"),
                ("mlp", "post_attention_layernorm", "post_mlp_dropout"),
            ):
                found[branch] = (x, x + seen[exit][1], y.grad + seen[entry][0].grad, y.grad)
        return found


def residuals(model, batches, loss_of):
    """The `residuals` rows of one step, by block and branch. It leaves its hooks on `model`."""
    blocks = blocks_of(model)
    streams = {name: _Streams(block) for name, block in blocks.items()}
    tokens = defaultdict(list)
    for batch in batches:
        loss_of(model, batch).backward()
        for name, block in blocks.items():
            for branch, tensors in streams[name].crossings(block).items():
                tokens[name, branch] += _tokens(name, batch, tensors)
    return {key: _figures(each) for key, each in tokens.items()}


def _tokens(name, batch, tensors):
    def rows(tensor):
        if tensor is None:
            return None
        tensor = tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor
        return tensor[real_tokens(name, batch, tensor.shape[:-1])].detach().double().cpu().numpy()

    x, y, g_x, g_y = map(rows, tensors)
    if x.shape != y.shape:
        x = g_x = None
    return [[None if part is None else part[i] for part in (x, y, g_x, g_y)] for i in range(len(y))]


def _figures(tokens):
    norm = np.linalg.norm
    figures = {
        "max_activation": max(abs(y).max() for _, y, _, _ in tokens),
        "grad_norm": np.sqrt(sum(g_y @ g_y for *_, g_y in tokens)),
    }
    if tokens[0][0] is not None:
        pairs = [(x, y) for x, y, *_ in tokens if x.any() and y.any()]
        figures["write_ratio"] = np.median([norm(y - x) / norm(x) for x, y in pairs])
        figures["influence"] = 1 - np.mean([x @ y / norm(x) / norm(y) for x, y in pairs])
        figures["feature_reuse"] = np.mean([x @ y / (y @ y) for x, y in pairs])
    if tokens[0][2] is not None:
        overlap = sum(g_y @ g_x for *_, g_x, g_y in tokens)
        figures["skip_share"] = overlap / sum(g_x @ g_x for *_, g_x, _ in tokens)
    return figures


def heads(model, batch, loss_of, monkeypatch):
    """The `heads` rows of one step, by block, branch and head. `model` must use eager attention."""
    calls = {}

    def spy_on(original):
        def spy(module, query, key, value, mask, **options):
            output, weights = original(module, query, key, value, mask, **options)
            output.retain_grad()
            calls[module] = (query.detach(), key.detach(), mask, options, output)
            return output, weights

        return spy

    blocks = blocks_of(model)
    for source in {sys.modules[type(block).__module__] for block in blocks.values()}:
        monkeypatch.setattr(
            source, "eager_attention_forward", spy_on(source.eager_attention_forward)
        )
    loss_of(model, batch).backward()
    monkeypatch.undo()
    rows = {}
    for name, block in blocks.items():
        inside = set(block.modules())
        own = [(module, *call) for module, call in calls.items() if module in inside]
        for branch, call in zip(("attention", "cross_attention"), own, strict=False):
            for head in range(call[1].shape[1]):
                rows[name, branch, head] = _head(name, batch, head, *call)
    return rows


def _head(name, batch, head, module, query, key, mask, options, output):
    shared = head // (query.shape[1] // key.shape[1])
    logits = query[:, head].double() @ key[:, shared].double().mT * options["scaling"]
    if cap := options.get("softcap"):
        logits = cap * torch.tanh(logits / cap)
    if (bias := options.get("position_bias")) is not None:
        logits = logits + bias[:, head].detach()
    if mask is not None:
        logits = logits + mask[:, 0]
    if hasattr(module, "sinks"):
        logits = torch.cat([logits, module.sinks[head].detach().expand(*logits.shape[:2], 1)], -1)
    logits = logits[real_tokens(name, batch, logits.shape[:2])]
    return {
        "grad_norm": float(output.grad[:, :, head].double().norm()),
        "entropy": float(torch.distributions.Categorical(logits=logits).entropy().mean()),
        "max_logit": float(logits.max()),
    }
