"""A layer's paged key-value cache, and the attention of one new token per sequence over it.

Queries, keys and values are `[sequences, heads, head_dim]`. A page has a slot for each of `PAGE` tokens.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_aligner.batch.device import to_device
from nemo_aligner.kernels.checked import agrees
from nemo_aligner.kernels.explicit_attention import Variant, attend_explicitly

PAGE = 64


def cache_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """On a CPU, attention scores have the cache's dtype, and bf16 would be too coarse for them."""
    return torch.float32 if device.type == "cpu" else dtype


class Pool:
    """One layer's pages. `keys` is `[pages, kv_heads, head_dim, PAGE]`, and `values` has the last two swapped."""

    def __init__(self, like: Tensor, pages: int) -> None:
        """`like` is some of the layer's keys."""
        (_, kv_heads, head_dim), dtype = like.shape, cache_dtype(like.device, like.dtype)
        self.keys = like.new_empty(0, kv_heads, head_dim, PAGE, dtype=dtype)
        self.values = like.new_empty(0, kv_heads, PAGE, head_dim, dtype=dtype)
        self.addresses = like.new_empty(2, dtype=torch.int64)
        """Where the two are in memory. The GPU's kernels look here, so a CUDA graph outlives a `resize`."""
        self.resize(pages)

    def resize(self, pages: int) -> None:
        """Add pages of zeros, or drop the last ones."""
        padding = (0, 0, 0, 0, 0, 0, 0, pages - len(self.keys))
        self.keys, self.values = F.pad(self.keys, padding), F.pad(self.values, padding)
        addresses = torch.tensor([self.keys.data_ptr(), self.values.data_ptr()])
        self.addresses.copy_(to_device(addresses, self.keys.device))

    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        for pages in (self.keys, self.values):
            pages.index_copy_(0, targets, pages.index_select(0, sources))

    def store(self, pages: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        self.keys[pages, :, :, slots] = k.to(self.keys.dtype)
        self.values[pages, :, slots] = v.to(self.values.dtype)

    def read(self, pages: Tensor, slots: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.keys[pages, :, :, slots].to(dtype), self.values[pages, :, slots].to(dtype)

    def gather(self, table: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A copy of each sequence's keys and values, as `[sequences, tokens, kv_heads, head_dim]`."""
        keys, values = self.keys[table].permute(0, 1, 4, 2, 3), self.values[table].transpose(2, 3)
        return keys.flatten(1, 2).to(dtype), values.flatten(1, 2).to(dtype)


class _Bags(NamedTuple):
    """What the CPU's attention looks up. A "part" is one query head's work on one page that it can see."""

    parts: Tensor
    """Each part's index in `[sequences, heads, table width]`, flattened."""
    queries: Tensor
    """Each part's index in `[sequences, heads]`, flattened."""
    key_rows: Tensor
    key_offsets: Tensor
    value_rows: Tensor
    value_offsets: Tensor
    mask: Tensor


class PagedAttention:
    """The attention of one decoding step, which each layer calls. It also stores the new keys and values."""

    def __init__(self, table: Tensor, positions: Tensor) -> None:
        """`table` has a row of page numbers for each sequence, and `positions` the position of its new token."""
        self.table, self.positions = table, positions
        self._bags: dict[tuple[int | None, ...], _Bags] = {}

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, pool: Pool, window: int | None, variant: Variant | None = None
    ) -> Tensor:
        if q.is_cuda and not variant and kernel_agrees(q.device, q.dtype, q.shape[1], *k.shape[1:]):
            return self.kernel(q, k, v, pool, window)
        if q.is_cpu and not variant:
            return self.by_lookup(q, k, v, pool, window)
        return self.portable(q, k, v, pool, window, variant)

    @functools.cached_property
    def _new_cells(self) -> tuple[Tensor, Tensor]:
        return self.table.gather(1, self.positions[:, None] // PAGE)[:, 0], self.positions % PAGE

    def _visible(self, window: int | None) -> Tensor:
        """`[sequences, tokens]`: which of the table's tokens each sequence attends to."""
        ages = self.positions[:, None] - torch.arange(self.table.shape[1] * PAGE, device=self.table.device)
        return (ages >= 0) & (ages < window) if window else ages >= 0

    def portable(
        self, q: Tensor, k: Tensor, v: Tensor, pool: Pool, window: int | None, variant: Variant | None = None
    ) -> Tensor:
        pool.store(*self._new_cells, k, v)
        keys, values = pool.gather(self.table, q.dtype)
        if variant:
            places = self.positions[:, None], torch.arange(keys.shape[1], device=q.device)[None]
            return attend_explicitly(q[:, None], keys, values, *places, window, variant)[:, 0]
        # Treat the query heads of a group as query positions, so that each group's keys are read once.
        grouped, visible = q.unflatten(1, (k.shape[1], -1)), self._visible(window)[:, None, None]
        mixed = F.scaled_dot_product_attention(grouped, keys.transpose(1, 2), values.transpose(1, 2), visible)
        return mixed.flatten(1, 2)

    def kernel(self, q: Tensor, k: Tensor, v: Tensor, pool: Pool, window: int | None) -> Tensor:
        from nemo_aligner.kernels.paged_triton import attend  # only PyTorch's CUDA builds include Triton

        return attend(q, k, v, pool.addresses, self.table, self.positions, window, PAGE)

    def by_lookup(self, q: Tensor, k: Tensor, v: Tensor, pool: Pool, window: int | None) -> Tensor:
        """For a CPU, where `embedding_bag` computes weighted sums of rows quickly, and without copying them.

        A page's scores are the sum of its keys' rows, weighted by the query's channels. The output is the sum of the
        values' rows, weighted by the probabilities.
        """
        pool.store(*self._new_cells, k, v)
        (sequences, heads, head_dim), shape = q.shape, (window, q.shape[1], *k.shape[1:])
        if shape not in self._bags:
            self._bags[shape] = self._make_bags(window, heads, k.shape[1], head_dim)
        bags = self._bags[shape]
        channels = (q.float() * head_dim**-0.5).flatten(0, 1).index_select(0, bags.queries)
        scores = _weighted_sums(pool.keys, bags.key_rows, bags.key_offsets, channels)
        weights = (
            scores.view(sequences, heads, -1).add_(bags.mask).softmax(2).view(-1, PAGE).index_select(0, bags.parts)
        )
        return _weighted_sums(pool.values, bags.value_rows, bags.value_offsets, weights).view(q.shape).to(q.dtype)

    def _make_bags(self, window: int | None, heads: int, kv_heads: int, head_dim: int) -> _Bags:
        visible = self._visible(window)[:, None]
        is_part = visible.unflatten(2, (-1, PAGE)).any(3).expand(-1, heads, -1)
        parts = is_part.flatten().nonzero()[:, 0]
        kv_head = torch.arange(heads)[:, None] // (heads // kv_heads)
        blocks = (self.table[:, None] * kv_heads + kv_head).flatten()[parts, None].int()
        earlier = (is_part.flatten().cumsum(0) - is_part.flatten().int()).int()
        return _Bags(
            parts,
            parts // self.table.shape[1],
            blocks * head_dim + torch.arange(head_dim, dtype=torch.int32),
            earlier * head_dim,
            blocks * PAGE + torch.arange(PAGE, dtype=torch.int32),
            earlier[:: self.table.shape[1]] * PAGE,
            torch.where(visible, 0, -torch.inf),
        )


def _weighted_sums(pages: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(rows.view(-1), pages.flatten(0, 2), offsets, mode="sum", per_sample_weights=weights.view(-1))


@functools.cache
def kernel_agrees(device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int) -> bool:
    """Check the kernel's outputs, and what it stores, on a long sequence and two short ones."""
    table = torch.tensor([[3, 0, 4, *range(5, 12)], [3, 1, *[0] * 8], [2, *[0] * 9]], device=device)
    attention = PagedAttention(table, torch.tensor([9 * PAGE + 1, 2 * PAGE - 1, 2], device=device))

    def results(is_fast: bool) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        q, k, v = (torch.randn(3, n, head_dim, generator=generator).to(device, dtype) for n in (heads, *[kv_heads] * 2))
        pool, path = Pool(k, 12), attention.kernel if is_fast else attention.portable
        for pages in (pool.keys, pool.values):
            pages.copy_(torch.randn(pages.shape, generator=generator).to(device))
        outputs = [row for window in (None, 7) for row in path(q, k, v, pool, window)]
        return [*outputs, pool.keys, pool.values]

    return agrees("paged attention", lambda: results(True), lambda: results(False))
