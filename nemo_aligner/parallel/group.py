"""A set of ranks and its collectives. A group of one rank needs no `torch.distributed` at all."""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_aligner.errors import AlignerError

T = TypeVar("T")

# torch 2.13 renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# Gloo's all-gather and reduce-scatter copy the whole tensor, so shards of at least this many bytes go point to point.
_LARGE = 1 << 16
_PORTION = 1 << 19


Meanwhile = Callable[[], None] | None
"""Other work, to be done while the tensors travel."""


def _finish(requests: Iterable[Any], meanwhile: Meanwhile = None) -> None:
    if meanwhile:
        meanwhile()
    for request in filter(None, requests):
        request.wait()


@dataclass(frozen=True)
class Group:
    members: tuple[int, ...] = (0,)
    """The global ranks of the group's members."""
    rank: int = 0
    """This process's index in `members`."""
    handle: Any = None

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    def share(self, count: int, rank: int | None = None) -> range:
        """The slice of `count` items that a rank gets in an even split. Earlier ranks take the remainder."""
        rank = self.rank if rank is None else rank
        each, extra = divmod(count, self.size)
        start = rank * each + min(rank, extra)
        return range(start, start + each + (rank < extra))

    def sum_(self, tensor: Tensor, meanwhile: Meanwhile = None) -> Tensor:
        """All-reduce in place."""
        pending = None
        if self.size == 2 and tensor.is_cpu and tensor.nbytes >= _LARGE and tensor.is_contiguous():
            for own in tensor.detach().view(-1).split(_PORTION):  # one exchange, where gloo's ring takes two
                self.exchange(1 - self.rank, own, other := torch.empty_like(own))
                own.add_(other)
        elif self.size > 1:
            pending = dist.all_reduce(tensor, group=self.handle, async_op=bool(meanwhile))
        _finish([pending], meanwhile)
        return tensor

    def broadcast_(self, tensor: Tensor, source: int) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor, self.members[source], group=self.handle)
        return tensor

    def gather(self, tensor: Tensor, out: Tensor | None = None) -> Tensor:
        """All-gather equal shards along dimension 0. If `out` is given, `tensor` must be this rank's slice of it."""
        if self.size == 1:
            return tensor
        if out is None:
            out = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])
        if tensor.is_cpu and tensor.nbytes >= _LARGE:
            shards = out.view(self.size, *tensor.shape)
            shards[self.rank] = tensor
            for ahead, behind in self._turns():
                self._transfer(shards[self.rank], ahead, shards[behind], behind)
        else:
            _all_gather(out, tensor.contiguous(), group=self.handle)
        return out

    def sum_scatter(self, tensor: Tensor, out: Tensor | None = None, meanwhile: Meanwhile = None) -> Tensor:
        """Reduce-scatter: this rank's equal shard of the sum. If given, `out` must be this rank's slice of `tensor`."""
        if self.size == 1:
            return self.sum_(tensor, meanwhile)
        if out is None:
            out = tensor.new_empty(len(tensor) // self.size, *tensor.shape[1:])
        pending = None
        if tensor.is_cpu and out.nbytes >= _LARGE:
            shards = tensor.reshape(self.size, -1)
            total, buffer = out.view(-1).copy_(shards[self.rank]), out.new_empty(_PORTION)
            for ahead, behind in self._turns():
                for sent, own in zip(shards[ahead].split(_PORTION), total.split(_PORTION), strict=True):
                    self._transfer(sent, ahead, buffer[: len(own)], behind)
                    own.add_(buffer[: len(own)])
        else:
            pending = _reduce_scatter(out, tensor.contiguous(), group=self.handle, async_op=bool(meanwhile))
        _finish([pending], meanwhile)
        return out

    def _turns(self) -> list[tuple[int, int]]:
        """The (destination, source) ranks for each round of an exchange in which every rank sends to every other."""
        return [((self.rank + step) % self.size, (self.rank - step) % self.size) for step in range(1, self.size)]

    def gather_objects(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.handle)
        return values

    def gather_distinct(self, own: list[T]) -> dict[tuple[int, ...], list[T]]:
        """Each distinct list, by the ranks that gave it. Lists with the same `repr` travel only once."""
        digest, alike = hashlib.sha256(repr(own).encode()).digest(), defaultdict(list)
        for rank, theirs in enumerate(self.gather_objects(digest)):
            alike[theirs].append(rank)
        return {tuple(ranks): self.from_rank(ranks[0], own) for ranks in alike.values()}

    def from_first(self, value: T) -> T:
        """Broadcast the first rank's `value` to every rank."""
        return self.from_rank(0, value)

    def from_rank(self, source: int, value: T) -> T:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, self.members[source], group=self.handle)
        return values[0]

    def first_does(self, work: Callable[[], T]) -> T:
        """Call `work` on the first rank only. Every rank returns its result, or raises its `AlignerError`."""
        result: Any = None
        failure = None
        try:
            result = work() if self.is_first else None
        except AlignerError as error:
            failure = error
        result, failure = self.from_first((result, failure))
        if failure:
            raise failure
        return result

    def each_does(self, work: Callable[[], T]) -> T:
        """Call `work` on every rank, and return this rank's result. If any raises an `AlignerError`, all raise it."""
        result: Any = None
        failure = None
        try:
            result = work()
        except AlignerError as error:
            failure = error
        self.raise_any(failure)
        return result

    def raise_any(self, failure: AlignerError | None) -> None:
        """If any rank has a failure, raise on all of them: its own on such a rank, and the earliest one's elsewhere."""
        for each in filter(None, self.gather_objects(failure)):
            raise failure or each

    def trade(self, parcels: Mapping[int, T], sources: Collection[int]) -> dict[int, T]:
        """Send an object to each of some ranks, and receive one from each of `sources`. Other ranks take no part."""
        pickled = {to: bytearray(pickle.dumps(each)) for to, each in parcels.items() if to != self.rank}
        sizes = {source: torch.tensor(0) for source in sources if source != self.rank}
        self.exchange_many({to: torch.tensor(len(each)) for to, each in pickled.items()}, sizes)
        buffers = {source: torch.empty(int(size), dtype=torch.uint8) for source, size in sizes.items()}
        self.exchange_many({to: torch.frombuffer(each, dtype=torch.uint8) for to, each in pickled.items()}, buffers)
        return {x: parcels[x] if x == self.rank else pickle.loads(buffers.pop(x).numpy().data) for x in sources}

    def exchange(
        self, peer: int, send: Tensor | None = None, receive: Tensor | None = None, meanwhile: Meanwhile = None
    ) -> None:
        """Send to and receive from `peer` in one batch, so that two ranks can do so at once without deadlock."""
        self._transfer(send, peer, receive, peer, meanwhile)

    def exchange_many(self, send: Mapping[int, Tensor], receive: Mapping[int, Tensor]) -> None:
        """Like `exchange`, with a contiguous tensor for each of several peers."""
        operations = [
            dist.P2POp(operation, tensor, self.members[peer], self.handle)
            for operation, tensors in ((dist.irecv, receive), (dist.isend, send))
            for peer, tensor in tensors.items()
        ]
        _finish(dist.batch_isend_irecv(operations) if operations else ())

    def _transfer(
        self, send: Tensor | None, to: int, receive: Tensor | None, source: int, meanwhile: Meanwhile = None
    ) -> None:
        wanted = ((dist.isend, None if send is None else send.detach().contiguous(), to), (dist.irecv, receive, source))
        operations = [dist.P2POp(op, t, self.members[peer], self.handle) for op, t, peer in wanted if t is not None]
        _finish(dist.batch_isend_irecv(operations) if operations else (), meanwhile)

    def connect(self, device: torch.device) -> None:
        """Run a first collective. NCCL needs all members in a group's first operation, and a send involves only two."""
        self.sum_(torch.zeros(1, device=device))
