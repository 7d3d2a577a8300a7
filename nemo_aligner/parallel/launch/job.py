"""Running a function on every rank: in this process, in a launcher's job, or in local ranks started here."""

import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from nemo_aligner.errors import InputError
from nemo_aligner.launcher import Placement, read_placement
from nemo_aligner.parallel.launch.lifeline import failing_together
from nemo_aligner.parallel.launch.local import run_local_ranks
from nemo_aligner.parallel.launch.process import join_world
from nemo_aligner.parallel.mesh import World

T = TypeVar("T")


def world_size(devices: int | None, nodes: int | None = None) -> int:
    """How many ranks the job has, checked against what the launcher started."""
    if place := read_placement():
        if devices and devices * (nodes or place.size // place.local_size) != place.size:
            raise InputError(
                f"trainer.devices={devices} does not match the launcher's {place.size} ranks; leave it unset, and have "
                f"{place.launcher} start a process for each device"
            )
        return place.size
    if nodes and nodes > 1:
        raise InputError(f"trainer.num_nodes={nodes} needs a launcher: start the command with torchrun, srun or mpirun")
    return devices or 1


def launch(
    work: Callable[[World], T],
    size: int,
    stop_on: Collection[signal.Signals] = (),
    answer: Callable[..., Any] = lambda *question: None,
) -> T:
    """Run `work` on every rank. Returns this rank's result or, if the ranks were started here, rank 0's.

    `work` handles the signals in `stop_on` itself, so they are forwarded to local ranks. `answer` stays in this
    process, and serves `World.ask_caller`.
    """
    place = read_placement()
    if place is None and size > 1:
        return run_local_ranks(work, size, stop_on, answer)
    place = place or Placement()
    if place.local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // place.local_size)))
    with _stopping_with_agent(), join_world(place) as world, failing_together(world.group, place):
        world.ask_caller = answer
        return work(world)


@contextmanager
def _stopping_with_agent() -> Iterator[None]:
    """Send this rank SIGTERM if torchrun's agent dies. On SIGUSR1 or SIGKILL, the agent does not tell its ranks."""
    agent, done = os.getppid(), threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            if os.getppid() != agent:
                os.kill(os.getpid(), signal.SIGTERM)
                return

    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
