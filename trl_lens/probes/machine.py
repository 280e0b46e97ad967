"""The batch's size, the step's time, memory, and the lens's own cost."""

import os
from functools import cache

import psutil
import torch

from trl_lens.probes.probe import Step
from trl_lens.schema.frames import Frame
from trl_lens.schema.tables import MACHINE

_process = cache(psutil.Process)


def machine_frame(
    step: Step, device: torch.device, training_seconds: float, lens_seconds: float
) -> Frame:
    tokens = step.tokens.get("tokens")
    return MACHINE.at(
        step.number,
        tokens=tokens,
        supervised_tokens=step.tokens.get("supervised_tokens"),
        step_seconds=training_seconds,
        tokens_per_second=None if tokens is None else tokens / training_seconds,
        host_memory_gib=_process(os.getpid()).memory_info().rss / 2**30,
        device_memory_gib=_device_memory_gib(device),
        lens_seconds=lens_seconds,
    )


def _device_memory_gib(device: torch.device) -> float | None:
    """What tensors hold now. The peak is not ours to reset."""
    module = torch.get_device_module(device)
    for query in ("memory_allocated", "current_allocated_memory"):
        if hasattr(module, query):
            return float(getattr(module, query)()) / 2**30
    return None
