"""How much memory there is to run out of."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from trl_lens.numerics.tensors import device_of
from trl_lens.probes.probe import Probe, Step, Subject
from trl_lens.schema.tables import CAPACITY

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Capacity(Probe):
    name = CAPACITY.name

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._done = False

    def after_backward(self, step: Step) -> None:
        if self._done:
            return
        self._done = True
        host = psutil.Process().memory_info().rss + psutil.virtual_memory().available
        with suppress(OSError, ValueError):  # It says "max" where there is no limit.
            host = min(host, int(_CONTAINER_LIMIT.read_text()))
        device = device_of(self.weights.anatomy.model)
        query = getattr(torch.get_device_module(device), "mem_get_info", None)
        step.emit(
            CAPACITY.at(
                step.number,
                host_memory_gib=host / 2**30,
                device_memory_gib=query(device)[1] / 2**30 if query else None,
            )
        )
