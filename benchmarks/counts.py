"""Counts what a step asks of a device. On a CPU the counts stand in for a GPU's timings."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_READS = ("item", "tolist", "cpu", "__bool__", "__float__", "__int__", "__index__")
# The size of their result depends on the values.
_DYNAMIC = ("nonzero", "bincount", "masked_select", "unique")


def counted(work: Callable[[], object]) -> Counter[str]:
    """The `operations`, the `waits` for the device and the `bytes` copied to the host.

    It goes by the call, since a CPU has no other side. So all `copies`, the calls of `copy_`,
    count as going to the host.
    """
    counts: Counter[str] = Counter()
    with _Transfers(counts), _Operations(counts):
        work()
    return counts


class _Operations(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        masks = name == "index" and any(getattr(i, "dtype", None) is torch.bool for i in args[1])
        self._counts.update(operations=1, waits=masks or name in _DYNAMIC)
        return func(*args, **kwargs or {})


class _Transfers(TorchFunctionMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        to_host = name == "to" and "cpu" in [a for a in (*args, *kwargs.values()) if type(a) is str]
        if isinstance(first := args[0] if args else None, Tensor) and (
            to_host or name == "copy_" or name in _READS
        ):
            self._counts.update(
                bytes=first.nbytes, waits=not kwargs.get("non_blocking"), copies=name == "copy_"
            )
        return func(*args, **kwargs)
