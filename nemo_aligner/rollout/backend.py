"""One copy of a model that decodes, in a trainer or in a server."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from nemo_aligner.batch.sample import ints
from nemo_aligner.parallel.mesh import Mesh
from nemo_aligner.rollout.base import Completion, Request
from nemo_aligner.rollout.decoding import Decoding, StopRule


class Backend(ABC):
    """All ranks of `mesh.replica` make the same calls. On its last rank, the `Decoding`s gain their tokens."""

    mesh: Mesh
    stop: StopRule

    @abstractmethod
    def add(self, work: Sequence[Decoding]) -> None:
        """At any time between steps. Equal prompts should be adjacent, to be computed once."""

    @abstractmethod
    def step(self) -> None:
        """Do a short piece of the work. A `Decoding` that is done or cancelled leaves."""

    @property
    @abstractmethod
    def busy(self) -> bool:
        """The same on every rank that a step needs."""

    @abstractmethod
    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Replace these whole tensors, while it is not busy."""

    def check(self) -> None:  # noqa: B027
        """Collective over all replicas, after their steps. Raises `Broken` on every rank if one has failed."""

    def close(self) -> None:  # noqa: B027
        """End any process that it started."""

    def complete(self, requests: Sequence[Request], version: int) -> list[Completion]:
        """Collective over all replicas, which divide the requests."""
        mesh = self.mesh
        groups = by_prompt(requests)[mesh.dp.rank :: mesh.dp.size]
        work = [Decoding(index, requests[index]) for group in groups for index in group]
        self.add(work)
        while self.busy:
            self.step()
        self.check()
        own = [(each.index, each.tokens, each.logprobs, self.stop.finished(each)) for each in work]
        gathered = mesh.world.gather_objects(own if mesh.replica.is_last else [])
        return [
            Completion(requests[index], ints(tokens), torch.tensor(logprobs), finished, version)
            for index, tokens, logprobs, finished in sorted(result for results in gathered for result in results)
        ]


def by_prompt(requests: Sequence[Request]) -> list[list[int]]:
    """The indices of each prompt's requests, which one replica should take. Long prompts go first, among their like."""
    groups: dict[bytes, list[int]] = {}
    for index, request in enumerate(requests):
        groups.setdefault(request.prompt.tobytes(), []).append(index)
    return [groups[prompt] for prompt in sorted(groups, key=len, reverse=True)]
