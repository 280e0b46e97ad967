"""A second device for machines without one: CPU tensors that say they are on `cpu:1`.

An operation that a GPU would refuse, because it mixes the device's tensors with the host's or hands
the device's to NumPy, raises here too. It shows nothing of a GPU's kernels, rounding or timing.
"""

import traceback
import weakref
from contextlib import contextmanager
from unittest import mock

import accelerate
import torch
import transformers
from torch._C import TensorBase
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE, HOST = torch.device("cpu", 1), torch.device("cpu")

_MAY_CROSS = ("copy_", "_foreach_copy_", "index", "index_put", "index_put_", "_index_put_impl_")
_counted = weakref.WeakKeyDictionary()
_places = weakref.WeakKeyDictionary()
"""By storage. None for what torch has made inside an operation, which fits either place."""


class DeviceMemory:
    """The bytes that tensors hold on the device. Reset `peak` at will."""

    held = peak = 0

    @classmethod
    def add(cls, count):
        cls.held += count
        cls.peak = max(cls.peak, cls.held)


@contextmanager
def pretend_device():
    """Trainers made in here use it. Gives the refusals, since the lens contains its errors."""
    refusals = []

    def refuse(what):
        refusals.append(f"{what}\n{''.join(traceback.format_stack())}")
        raise RuntimeError(what)

    def numpy(tensor, *, force=False):
        if _place(tensor) == DEVICE and not force:
            refuse("A tensor on the device cannot become an array.")
        return TensorBase.numpy(tensor, force=force)

    set_up = transformers.TrainingArguments.device.fget
    with (
        mock.patch.multiple(
            torch.Tensor,
            device=property(lambda tensor: _place(tensor) or DEVICE),
            to=_to,
            cpu=lambda tensor: _to(tensor, HOST),
            numpy=numpy,
        ),
        mock.patch.object(accelerate.Accelerator, "device", DEVICE),
        mock.patch.object(
            transformers.TrainingArguments, "device", property(lambda own: set_up(own) and DEVICE)
        ),
        _Factories(),
        _Operations(refuse),
    ):
        yield refusals


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _place(tensor):
    return torch.device("meta") if tensor.is_meta else _places.get(_storage(tensor), HOST)


def _put(result, place):
    for tensor in _tensors(result):
        storage = _storage(tensor)
        if counted := _counted.pop(storage, None):
            counted()
        _places[storage] = place
        if place == DEVICE:
            DeviceMemory.add(size := storage.nbytes())
            _counted[storage] = weakref.finalize(storage, DeviceMemory.add, -size)
    return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _to(tensor, *arguments, copy=False, **keywords):
    place, dtype, *_ = torch._C._nn._parse_to(*arguments, **keywords)
    place = next((other.device for other in _tensors(arguments)), place)
    if place is not None and place.type != "cpu":
        return TensorBase.to(tensor, *arguments, copy=copy, **keywords)
    cast = TensorBase.to(tensor, dtype or tensor.dtype, copy=copy)
    return cast if place in (None, cast.device) else _Transfer.apply(cast, place)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, place):
        context.source = tensor.device
        return _put(tensor.clone(), DEVICE if place == DEVICE else HOST)

    @staticmethod
    def backward(context, gradient):
        return _Transfer.apply(gradient, context.source), None


class _Factories(TorchFunctionMode):
    """A tensor made from Python is where its `device` says, or else on the host."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result, given = function(*args, **kwargs), _tensors((args, kwargs))
        if not isinstance(result, torch.Tensor) or (given and kwargs.get("device") is None):
            return result
        place = DEVICE if torch.device(kwargs.get("device") or HOST) == DEVICE else HOST
        is_shared = any(_storage(result) is _storage(tensor) for tensor in given)
        return _to(result, place) if is_shared else _put(result, place)


class _Operations(TorchDispatchMode):
    """A result is where its operands are. A scalar on the host may join the device's tensors."""

    def __init__(self, refuse):
        super().__init__()
        self._refuse = refuse

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        given = _tensors((args, kwargs))
        places = [_place(tensor) for tensor in given]
        if name in _MAY_CROSS and not ("index" in name and places[0] == HOST):
            places = places[:1]
        strict = name in ("stack", "cat") or (name.endswith("_") and places[:1] == [HOST])
        binding = [place for t, place in zip(given, places, strict=False) if t.ndim or strict]
        if DEVICE in places and HOST in binding:
            self._refuse(f"{operation} got tensors on both the device and the host.")
        result = operation(*args, **kwargs)
        place = DEVICE if DEVICE in places else HOST if HOST in (binding or places) else None
        old = {id(_storage(tensor)) for tensor in given}
        _put([tensor for tensor in _tensors(result) if id(_storage(tensor)) not in old], place)
        return result
