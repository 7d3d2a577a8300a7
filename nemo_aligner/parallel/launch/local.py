"""Ranks on this machine, started and watched by this process."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, TypeVar

import torch

from nemo_aligner.errors import AlignerError
from nemo_aligner.launcher import Placement
from nemo_aligner.parallel.launch.handover import hiding_unguarded_script, pack, pack_whole
from nemo_aligner.parallel.launch.lifeline import SETTLE_SECONDS, as_reported
from nemo_aligner.parallel.launch.process import join_world
from nemo_aligner.parallel.launch.signals import handling, leave_ctrl_c_to_parent, quitting_at_second_ctrl_c
from nemo_aligner.parallel.mesh import World

T = TypeVar("T")


class _Question(NamedTuple):
    """What a rank asks the process that started it. It then waits for the answer."""

    topic: str
    arguments: tuple[Any, ...]


def run_local_ranks(
    work: Callable[[World], T], size: int, stop_on: Collection[signal.Signals], answer: Callable[..., Any]
) -> T:
    payload = pack(work)
    answers: dict[str, Callable[..., Any]] = {"caller": answer, "whole job": cache(lambda: pack_whole(work))}
    # A fork server imports torch once for all ranks and, unlike this process, has no threads or CUDA state to break.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["nemo_aligner.parallel.launch.preload"])
    threads = max(1, torch.get_num_threads() // size)
    processes: list[Any] = []
    pipes = []

    def pass_on(number: signal.Signals) -> None:
        for process in processes:
            if process.is_alive():
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    with tempfile.TemporaryDirectory(prefix="nemo-aligner-") as folder:
        try:
            for rank in range(size):
                ours, theirs = context.Pipe()
                place = Placement(rank=rank, size=size, local_rank=rank, local_size=size)
                arguments = (payload, place, f"{folder}/store", threads, dict(os.environ), theirs)
                process = context.Process(target=_rank_main, args=arguments)
                with hiding_unguarded_script():
                    process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            with handling(stop_on, quitting_at_second_ctrl_c(pass_on)):
                return _first_result(processes, pipes, answers)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _first_result(processes: list[Any], pipes: list[Connection], answers: Mapping[str, Callable[..., Any]]) -> Any:
    """Wait for all ranks and return rank 0's result. Raises the earliest failure, as it causes the later ones."""
    results: dict[int, Any] = {}
    failures: list[tuple[float, int]] = []
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
        if not (ready := wait(waiting, SETTLE_SECONDS if failures else None)):
            break
        for pipe in ready:
            rank = pipes.index(pipe)  # type: ignore[arg-type]
            try:
                message = pickle.loads(pipes[rank].recv_bytes())
            except (EOFError, ConnectionError):
                processes[rank].join()
                code = processes[rank].exitcode
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                raise AlignerError(f"rank {rank} {how}") from None
            if isinstance(message, _Question):
                with suppress(ConnectionError):  # the rank has died, which the next read reports
                    pipes[rank].send(answers[message.topic](*message.arguments))
                continue
            failed_at, results[rank] = message
            if failed_at:
                failures.append((failed_at, rank))
    if failures:
        raise results[min(failures)[1]]
    return results[0]


def _rank_main(
    payload: bytes, place: Placement, meeting_file: str, threads: int, variables: dict[str, str], pipe: Connection
) -> None:
    def ask(topic: str, *arguments: Any) -> Any:
        pipe.send(_Question(topic, arguments))
        return pipe.recv()

    def unpack() -> Any:
        with suppress(AttributeError):  # a name that the script defines under its `__main__` guard
            return pickle.loads(payload)
        return pickle.loads(ask("whole job"))

    threading.Thread(target=_exit_with_parent, daemon=True).start()
    leave_ctrl_c_to_parent()
    os.environ.update(variables)
    torch.set_num_threads(threads)
    outcome: tuple[float | None, Any]
    try:
        with join_world(place, meeting_file) as world:
            if world.group.is_first:
                world.ask_caller = partial(ask, "caller")
            outcome = None, unpack()(world)
            world.group.gather_objects(None)  # a barrier, so that no rank disconnects while another still needs it
    except Exception as error:
        outcome = time.time(), error if isinstance(error, OSError) else as_reported(error, place.rank)
    sys.stdout.flush()
    pipe.send_bytes(pickle.dumps(outcome))
    _exit_with_parent()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
