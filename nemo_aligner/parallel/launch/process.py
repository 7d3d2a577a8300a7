"""Preparing one process to be a rank."""

import ctypes
import gc
import os
import platform
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from nemo_aligner.console import speak
from nemo_aligner.errors import AlignerError, InputError
from nemo_aligner.launcher import LOOPBACK, Placement
from nemo_aligner.parallel.group import Group
from nemo_aligner.parallel.mesh import World

# This is long because ranks wait in a collective while rank 0 calls a reward function or writes the model.
_TIMEOUT = timedelta(hours=1)
_MEETING_TIMEOUT = timedelta(minutes=10)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"


@contextmanager
def join_world(place: Placement, meeting_file: str | None = None) -> Iterator[World]:
    """Join the job's process group. Local ranks rendezvous through a file, and a launcher's ranks at its address."""
    speak(place.rank == 0)
    device = _choose_device(place.local_rank)
    if place.size == 1:
        yield World(device)
        return
    defaults = {}
    if not dist.is_initialized():
        if place.is_local:
            defaults = {name: x for name, x in loopback_variables().items() if name not in os.environ}
            os.environ.update(defaults)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if meeting_file or place.launcher == "torchrun":
            method = f"file://{meeting_file}" if meeting_file else "env://"
            dist.init_process_group(backend, method, _TIMEOUT, place.size, place.rank)
        else:
            dist.init_process_group(backend, None, _TIMEOUT, place.size, place.rank, _meet(place))
    world = World(device, Group(tuple(range(place.size)), place.rank, dist.group.WORLD))
    world.keeps_nccl_local = NCCL_INTERFACE in defaults
    yield world
    # Keep a launcher's group: its store would give a second job in this process the first job's stale addresses.
    if meeting_file:
        if device.type == "cuda":
            gc.collect()  # NCCL waits until the CUDA graphs that hold its collectives are gone
        dist.destroy_process_group()


def side_group(ranks: Group) -> Group:
    """Collective. A separate gloo group of the same ranks, so that a second thread can communicate concurrently."""
    if ranks.size == 1:
        return ranks
    return replace(ranks, handle=dist.new_group(list(ranks.members), _TIMEOUT, backend="gloo"))


def _meet(place: Placement) -> dist.Store:
    if place.host is None:
        raise InputError(
            f"{place.launcher} started ranks on several nodes, which need the first one's address: set MASTER_ADDR "
            "for all of them, as with `mpirun -x MASTER_ADDR=$(hostname)`"
        )
    is_first = place.rank == 0
    try:
        # By default, TCPStore listens on every interface.
        listener = socket.create_server((LOOPBACK, place.port)).detach() if is_first and place.is_local else None
        store = dist.TCPStore(place.host, place.port, place.size, is_first, _MEETING_TIMEOUT, master_listen_fd=listener)
    except (OSError, dist.DistError) as error:
        raise AlignerError(
            f"the ranks cannot meet at {place.host}:{place.port} ({str(error).splitlines()[0]}). Check that they all "
            "started, or set MASTER_ADDR and MASTER_PORT to the first one's node and a free port"
        ) from None
    store.set_timeout(_TIMEOUT)
    return store


def loopback_variables() -> dict[str, str]:
    """The environment variables that restrict gloo and NCCL to the loopback interface."""
    names = (name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    return {variable: name for name in names for variable in ("GLOO_SOCKET_IFNAME", NCCL_INTERFACE)}


def _choose_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        _keep_freed_memory()
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise InputError(
            f"local rank {local_rank} has no GPU, since this node shows {torch.cuda.device_count()}. Lower --devices, "
            "give Slurm --gpus-per-node and not --gpus-per-task, or set CUDA_VISIBLE_DEVICES= to run on the CPU"
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _keep_freed_memory() -> None:
    """Stop glibc from returning freed activations to the kernel, so that the next ones need not page-fault."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never
