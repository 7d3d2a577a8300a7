"""`paged.PagedAttention` in Triton: store the new keys and values, attend to splits of the keys, and merge those.

Splitting lets many programs share one long sequence, so that a rollout's last responses still fill the GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_NO_WINDOW = 1 << 30
_PAGES_PER_SPLIT, _MOST_SPLITS = 4, 64


@triton.jit
def _pages_at(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=["table_width"])
def store_kernel(
    k: tl.tensor,
    v: tl.tensor,
    addresses: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    table_width: int,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
) -> None:
    """A program for each sequence and key-value head."""
    sequence, head, channels = tl.program_id(0), tl.program_id(1), tl.arange(0, CHANNEL_BLOCK)
    is_channel, own = channels < CHANNELS, (sequence * KV_HEADS + head) * CHANNELS + channels
    position = tl.load(positions + sequence)
    page, slot = tl.load(table + sequence * table_width + position // PAGE), position % PAGE
    start = (page * KV_HEADS + head) * (PAGE * CHANNELS)
    keys, values = _pages_at(addresses, k), _pages_at(addresses + 1, k)
    tl.store(keys + start + channels * PAGE + slot, tl.load(k + own, mask=is_channel), mask=is_channel)
    tl.store(values + start + slot * CHANNELS + channels, tl.load(v + own, mask=is_channel), mask=is_channel)


@triton.jit(do_not_specialize=["table_width", "window"])
def split_kernel(
    queries: tl.tensor,
    addresses: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    outputs: tl.tensor,
    masses: tl.tensor,
    table_width: int,
    window: int,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    LEAST_PAGES: tl.constexpr,
) -> None:
    """A program for each sequence, key-value head and split. It writes its scores' log-sum-exp, and any output."""
    sequence, head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    members, channels, slots = tl.arange(0, GROUP_BLOCK), tl.arange(0, CHANNEL_BLOCK), tl.arange(0, PAGE)
    rows, is_member, is_channel = (sequence * KV_HEADS + head) * GROUP + members, members < GROUP, channels < CHANNELS
    is_query = is_member[:, None] & is_channel[None, :]
    q = tl.load(queries + rows[:, None] * CHANNELS + channels[None, :], mask=is_query, other=0.0)
    keys, values = _pages_at(addresses, queries), _pages_at(addresses + 1, queries)
    position = tl.load(positions + sequence).to(tl.int32)
    first, end = tl.maximum(position - window + 1, 0) // PAGE, position // PAGE + 1
    share = tl.maximum(tl.cdiv(end - first, splits), LEAST_PAGES)

    peak = tl.full([GROUP_BLOCK], float("-inf"), tl.float32)
    # `total` starts at 1, so that a split without pages does not divide by 0. The first page multiplies that 1 by 0.
    total = tl.full([GROUP_BLOCK], 1.0, tl.float32)
    mixed = tl.zeros([GROUP_BLOCK, CHANNEL_BLOCK], tl.float32)
    for index in range(first + split * share, tl.minimum(first + (split + 1) * share, end)):
        start = (tl.load(table + sequence * table_width + index) * KV_HEADS + head) * (PAGE * CHANNELS)
        k = tl.load(keys + start + channels[:, None] * PAGE + slots[None, :], mask=is_channel[:, None], other=0.0)
        v = tl.load(values + start + slots[:, None] * CHANNELS + channels[None, :], mask=is_channel[None, :], other=0.0)
        ages = position - index * PAGE - slots[None, :]
        scores = tl.dot(q, k, input_precision="ieee") * CHANNELS**-0.5
        scores = tl.where((ages >= 0) & (ages < window), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak, total = higher, total * fade + tl.sum(weights, 1)
    own = rows * splits + split
    is_output = is_query & (first + split * share < end)
    tl.store(outputs + own[:, None] * CHANNELS + channels[None, :], mixed / total[:, None], mask=is_output)
    tl.store(masses + own, peak + tl.log(total), mask=is_member)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    outputs: tl.tensor,
    masses: tl.tensor,
    merged: tl.tensor,
    splits: int,
    CHANNELS: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
) -> None:
    """A program for each sequence and query head."""
    row, numbers, channels = tl.program_id(0), tl.arange(0, SPLIT_BLOCK), tl.arange(0, CHANNEL_BLOCK)
    own, is_split, is_channel = row * splits + numbers, numbers < splits, channels < CHANNELS
    mass = tl.load(masses + own, mask=is_split, other=float("-inf"))
    weights = tl.exp(mass - tl.max(mass, 0))
    is_value = (mass[:, None] != float("-inf")) & is_channel[None, :]
    parts = tl.load(outputs + own[:, None] * CHANNELS + channels[None, :], mask=is_value, other=0.0)
    mixed = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(merged + row * CHANNELS + channels, mixed.to(merged.dtype.element_ty), mask=is_channel)


def attend(
    q: Tensor, k: Tensor, v: Tensor, addresses: Tensor, table: Tensor, positions: Tensor, window: int | None, page: int
) -> Tensor:
    (sequences, heads, channels), kv_heads = q.shape, k.shape[1]
    q, k, v, group = q.contiguous(), k.contiguous(), v.contiguous(), heads // kv_heads
    group_block, channel_block = (max(triton.next_power_of_2(n), 16) for n in (group, channels))  # `tl.dot` needs 16
    sizes, width = (page, kv_heads, channels, channel_block), table.stride(0)
    splits = min(triton.cdiv(table.shape[1], _PAGES_PER_SPLIT), _MOST_SPLITS)
    outputs = q.new_empty(sequences, heads, splits, channels, dtype=torch.float32)
    masses, merged = outputs.new_empty(outputs.shape[:3]), torch.empty_like(q)
    store_kernel[sequences, kv_heads](k, v, addresses, table, positions, width, *sizes)
    split_kernel[sequences, kv_heads, splits](
        *(q, addresses, table, positions, outputs, masses, width, window or _NO_WINDOW),
        *(*sizes, group, group_block, _PAGES_PER_SPLIT),
    )
    merge_kernel[(sequences * heads,)](outputs, masses, merged, splits, channels, channel_block, _MOST_SPLITS)
    return merged
