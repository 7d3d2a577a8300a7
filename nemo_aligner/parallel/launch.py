"""Running a function on every rank: in this process, in a launcher's job, or in local ranks started here."""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

from nemo_aligner.errors import AlignerError, InputError
from nemo_aligner.parallel.mesh import World
from nemo_aligner.parallel.process import join_world
from nemo_aligner.parallel.signals import handling

T = TypeVar("T")


def world_size(devices: int | None, nodes: int | None = None) -> int:
    """How many ranks the job has, checked against what the launcher started."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        size = int(os.environ["WORLD_SIZE"])
        if devices and devices * (nodes or size // int(os.environ.get("LOCAL_WORLD_SIZE", size))) != size:
            raise InputError(f"trainer.devices={devices} does not match the launcher's {size} ranks; leave it unset")
        return size
    if nodes and nodes > 1:
        raise InputError(f"trainer.num_nodes={nodes} needs a launcher: start the command with torchrun on each node")
    return devices or 1


def launch(work: Callable[[World], T], size: int, stop_on: Collection[signal.Signals] = ()) -> T:
    """Returns this rank's result or, from local ranks, the first rank's.

    `work` handles the signals in `stop_on` itself, so they are passed on to local ranks.
    """
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, local_rank = int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", 0))
    elif size == 1:
        rank = local_rank = 0
    else:
        return _run_local_ranks(work, size, stop_on)
    with join_world(rank, size, local_rank) as world:
        return work(world)


def _run_local_ranks(work: Callable[[World], T], size: int, stop_on: Collection[signal.Signals]) -> T:
    try:
        payload = pickle.dumps(work)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(f"cannot hand the job to {size} ranks ({error}); define functions at module level") from None
    # A fork server imports torch once for all ranks and, unlike this process, has no threads or CUDA state to break.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["nemo_aligner.parallel.preload"])
    threads = max(1, torch.get_num_threads() // size)
    processes: list[Any] = []
    pipes = []

    def pass_on(number: signal.Signals) -> None:
        for process in processes:
            if process.is_alive():
                os.kill(process.pid, number)

    with tempfile.TemporaryDirectory(prefix="nemo-aligner-") as folder:
        try:
            for rank in range(size):
                reader, writer = context.Pipe(duplex=False)
                arguments = (payload, rank, size, f"file://{folder}/store", threads, dict(os.environ), writer)
                process = context.Process(target=_rank_main, args=arguments)
                process.start()
                writer.close()
                processes.append(process)
                pipes.append(reader)
            with handling(stop_on, pass_on):
                return _first_result(processes, pipes)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _first_result(processes: list[Any], pipes: list[Connection]) -> Any:
    """Wait for every rank. On a failure, raise the earliest one: the later ones are its lost connections."""
    results: dict[int, Any] = {}
    while len(results) < len(pipes):
        failures = []
        for pipe in wait([pipe for rank, pipe in enumerate(pipes) if rank not in results]):
            rank = pipes.index(pipe)  # type: ignore[arg-type]
            try:
                failed_at, results[rank] = pickle.loads(pipes[rank].recv_bytes())
            except EOFError:
                processes[rank].join()
                code = processes[rank].exitcode
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                raise AlignerError(f"rank {rank} {how}") from None
            if failed_at:
                failures.append((failed_at, rank))
        if failures:
            raise results[min(failures)[1]]
    return results[0]


def _rank_main(
    payload: bytes, rank: int, size: int, rendezvous: str, threads: int, environment: dict[str, str], pipe: Connection
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C, and ends its ranks
    os.environ.update(environment)
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if loopback else ():
        os.environ.setdefault(variable, str(loopback))
    torch.set_num_threads(threads)
    outcome: tuple[float | None, Any]
    try:
        with join_world(rank, size, rank, rendezvous) as world:
            outcome = None, pickle.loads(payload)(world)
    except (AlignerError, OSError) as error:
        outcome = time.time(), error
    except Exception:
        outcome = time.time(), AlignerError(f"rank {rank} failed:\n{traceback.format_exc().rstrip()}")
    sys.stdout.flush()
    pipe.send_bytes(pickle.dumps(outcome))
    _exit_with_parent()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
