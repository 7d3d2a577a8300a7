"""Preparing one process to be a rank."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from nemo_aligner.console import speak
from nemo_aligner.errors import InputError
from nemo_aligner.parallel.group import Group
from nemo_aligner.parallel.mesh import World

# Ranks wait in a collective while the first one calls a reward function or writes the model.
_TIMEOUT = timedelta(hours=1)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def join_world(rank: int, size: int, local_rank: int, rendezvous: str = "env://") -> Iterator[World]:
    speak(rank == 0)
    device = _choose_device(local_rank)
    if size == 1:
        yield World(device)
        return
    ours = not dist.is_initialized()
    if ours:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, rendezvous, _TIMEOUT, size, rank)
    world = World(device, Group(tuple(range(size)), rank, dist.group.WORLD))
    yield world
    world.group.gather_objects(None)  # no rank hangs up on one that still needs it
    # A launcher's store would hand a second job in this process the first one's addresses, so its group stays.
    if ours and rendezvous != "env://":
        dist.destroy_process_group()


def _choose_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        _keep_freed_memory()
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise InputError(
            f"local rank {local_rank} has no GPU, since this node shows {torch.cuda.device_count()}. Lower "
            "--devices, or set CUDA_VISIBLE_DEVICES= to run on the CPU"
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _keep_freed_memory() -> None:
    """By default glibc returns each freed activation to the kernel, and the next one faults its pages back in."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never
