"""The job's ranks, arranged as tensor x context x data x pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from signal import Signals
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nemo_aligner.errors import Signalled
from nemo_aligner.parallel.group import Group


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    world: Group = field(default_factory=Group)
    tp: Group = field(default_factory=Group)
    pp: Group = field(default_factory=Group)
    dp: Group = field(default_factory=Group)
    """The ranks that hold the same part of the model, and sum its gradients. They include the context ranks."""
    cp: Group = field(default_factory=Group)
    """The neighbours within `dp` that split each micro-batch's tokens."""
    replica: Group = field(default_factory=Group)
    """The tensor x pipeline ranks that together hold one copy of the model, ordered by pipeline stage."""
    ends: Group = field(default_factory=Group)
    """The first and last stage of this rank's pipeline, which both hold a tied embedding."""
    team: Group = field(default_factory=Group)
    """The tensor x context x pipeline ranks that work on the same samples. The last one has their outputs."""
    shards_weights: bool = False
    """Whether each rank of `dp` keeps only a shard of the large weights."""

    @property
    def team_count(self) -> int:
        return self.dp.size // self.cp.size

    @property
    def team_index(self) -> int:
        return self.dp.rank // self.cp.size


class World:
    """All ranks of a job. Each model asks it for a mesh, and models may differ in their layouts."""

    def __init__(self, device: torch.device, group: Group | None = None) -> None:
        self.device = device
        self.group = group or Group()
        self.signals: Sequence[Signals] = ()
        """The stop signals that this rank has received, if its work handles any."""
        self.ask_caller: Callable[..., Any] = lambda *question: None
        """Calls `launch`'s `answer` in the process that launched the job. Of local ranks, only the first can."""
        self.keeps_nccl_local = False
        """Whether joining this job restricted NCCL to the loopback interface, where the user had chosen none."""
        self._groups = {self.group.members: self.group.handle}

    def gather_unless_signalled(self, value: Any) -> list[Any]:
        """Collective. All-gather `value`, but raise `Signalled` on all ranks if any has received a stop signal."""
        values, signals = zip(*self.group.gather_objects((value, list(self.signals))), strict=True)
        if received := [number for own in signals for number in own]:
            raise Signalled(max(received).name)  # SIGTERM outranks SIGUSR1
        return list(values)

    def mesh(self, tp: int = 1, pp: int = 1, cp: int = 1, shard_weights: bool = False) -> Mesh:
        """Collective. Build a mesh. Tensor-parallel ranks, which talk most, are adjacent; stages are furthest apart."""
        grid = np.arange(self.group.size).reshape(pp, -1, tp)
        pipelines = grid.transpose(1, 2, 0).reshape(-1, pp)
        mesh = Mesh(
            self.device,
            self.group,
            tp=self._own_group(grid.reshape(-1, tp)),
            pp=self._own_group(pipelines),
            dp=self._own_group(grid.transpose(0, 2, 1).reshape(pp * tp, -1)),
            cp=self._own_group(grid.transpose(0, 2, 1).reshape(-1, cp)),
            replica=self._own_group(grid.transpose(1, 0, 2).reshape(-1, pp * tp)),
            team=self._own_group(grid.reshape(pp, -1, cp * tp).transpose(1, 0, 2).reshape(-1, pp * cp * tp)),
            shards_weights=shard_weights and grid.shape[1] > 1,
        )
        return replace(mesh, ends=self._own_group(pipelines[:, [0, -1]])) if pp > 1 else mesh

    def _own_group(self, rows: np.ndarray) -> Group:
        """Create a process group for each row, which all ranks must do together. Returns this rank's group."""
        own = Group((self.group.rank,))
        for members in map(tuple, rows.tolist()):
            if len(members) > 1 and members not in self._groups:
                self._groups[members] = dist.new_group(members)
            if self.group.rank in members:
                own = Group(members, members.index(self.group.rank), self._groups.get(members))
        own.connect(self.device)
        return own
