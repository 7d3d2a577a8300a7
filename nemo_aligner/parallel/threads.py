"""Tensor-parallel ranks as threads of this process, to try a layout on a tiny model before a job starts."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from nemo_aligner.parallel.group import Group, Meanwhile

T = TypeVar("T")


@dataclass(frozen=True)
class ThreadGroup(Group):
    """Has the two collectives that a forward and backward pass use. `handle` is a barrier and a slot for each rank."""

    def _shared(self, tensor: Tensor) -> list[Tensor]:
        barrier, slots = self.handle
        slots[self.rank] = tensor.detach().clone()
        barrier.wait()
        tensors = list(slots)
        barrier.wait()
        return tensors

    def sum_(self, tensor: Tensor, meanwhile: Meanwhile = None) -> Tensor:
        if meanwhile:
            meanwhile()
        return tensor.copy_(torch.stack(self._shared(tensor)).sum(0))

    def gather(self, tensor: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.cat(self._shared(tensor))


def thread_groups(size: int) -> list[ThreadGroup]:
    """Each rank's view of a new group."""
    handle = threading.Barrier(size, timeout=60), [None] * size
    return [ThreadGroup(tuple(range(size)), rank, handle) for rank in range(size)]


def on_threads(work: Callable[[int], T], groups: Sequence[ThreadGroup]) -> list[T]:
    """Call `work(rank)` for every rank at once. Raises the failure that came first."""
    barrier: Any = groups[0].handle[0]

    def run(rank: int) -> T:
        try:
            return work(rank)
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(groups)) as pool:
        futures = [pool.submit(run, rank) for rank in range(len(groups))]
    in_order = sorted(futures, key=lambda each: isinstance(each.exception(), threading.BrokenBarrierError))
    return [each.result() for each in in_order]
