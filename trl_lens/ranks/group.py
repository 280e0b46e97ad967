"""The processes of one run, and the one collective that the lens communicates through."""

import pickle
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray

T = TypeVar("T")

# Well below the ten minutes after which NCCL takes a waiting job down.
_TIMEOUT = timedelta(minutes=3)
_LENGTH = struct.Struct("<Q")
_MIN_BUFFER_BYTES = 1024
_FAILED = "failed"


class RankError(Exception):
    """Another rank failed, or the ranks have lost contact with each other."""


class Ranks:
    """Everything here must be called by every rank. Alone, nothing is sent.

    Messages go through a gloo group of the lens's own, so they never wait for a device, and a
    rank that does not answer costs the lens and not training. All have one size, so two ranks that
    have fallen out of step find that out, where unequal buffers would abort the process.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.size = group.size() if group else 1
        self.index = group.rank() if group else 0
        self.lost = ""
        """Why the ranks can no longer talk."""
        self._group = group
        self._buffer_bytes = _MIN_BUFFER_BYTES

    @classmethod
    def connect(cls) -> Self:
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return cls()
        return cls(dist.new_group(backend="gloo", timeout=_TIMEOUT))

    def close(self) -> None:
        """Close the group, which releases any rank that is waiting for this one."""
        group, self._group = self._group, None
        if group is not None:
            self.lost = self.lost or "the run has ended"
            with suppress(Exception):  # The user may have taken every group down already.
                dist.destroy_process_group(group)

    def gather(self, value: T, topic: str, *, recurring: bool = False) -> list[T]:
        """Each rank's `value`. A `recurring` one enlarges the buffer, to need one collective."""
        if self.size == 1:
            return [value]
        topics, values = zip(*self._exchange((topic, value), recurring), strict=True)
        if _FAILED in topics:
            culprit = topics.index(_FAILED)
            raise RankError(f"on rank {culprit}, {values[culprit]}")
        if len(set(topics)) > 1:
            raise self._lose(f"they are out of step ({' against '.join(sorted(set(topics)))})")
        return list(values)

    def total(self, values: ArrayLike, topic: str) -> NDArray[np.float64]:
        """The sum over the ranks, with the same bits on each."""
        return np.asarray(np.sum(self.gather(np.asarray(values, np.float64), topic), axis=0))

    def barrier(self, topic: str) -> None:
        """Raise unless every rank has come this far. Call it before training's own collectives."""
        self.gather(None, topic)

    @contextmanager
    def together(self, topic: str) -> Iterator[None]:
        """Work in which an error on one rank becomes a `RankError` at the others' next message."""
        try:
            yield
        except RankError:
            raise
        except Exception as error:
            if self.size > 1 and not self.lost:
                self._exchange((_FAILED, f"{type(error).__name__}: {error}"), recurring=False)
            raise
        self.barrier(f"the end of {topic}")

    def _exchange(self, message: object, recurring: bool) -> list[Any]:
        if self.lost:
            raise self._lose(self.lost)
        data = pickle.dumps(message)
        data = _LENGTH.pack(len(data)) + data
        buffers = self._all_gather(data, self._buffer_bytes)
        needed = _LENGTH.size + max(_LENGTH.unpack_from(buffer)[0] for buffer in buffers)
        if needed > self._buffer_bytes:
            buffers = self._all_gather(data, needed)
            self._buffer_bytes = needed * 5 // 4 if recurring else self._buffer_bytes
        return [pickle.loads(buffer[_LENGTH.size :]) for buffer in buffers]

    def _all_gather(self, data: bytes, size: int) -> list[memoryview]:
        sent = torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8)
        received = torch.empty(self.size, size, dtype=torch.uint8, device="cpu")
        try:
            dist.all_gather(list(received), sent, group=self._group)
        except (RuntimeError, ValueError) as error:
            raise self._lose("one of them did not answer") from error
        return [row.data for row in received.numpy()]

    def _lose(self, reason: str) -> RankError:
        self.lost = reason
        self.close()
        return RankError(f"the ranks have lost contact with each other: {reason}")
