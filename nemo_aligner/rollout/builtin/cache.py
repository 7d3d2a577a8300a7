"""The paged KV cache, and its page table. Responses to the same prompt share that prompt's pages."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_aligner.batch.device import to_device
from nemo_aligner.kernels.paged import PAGE, Pool


class Page:
    """A place in every layer's pool. It is free again once no sequence refers to it."""

    def __init__(self, free: list[int]) -> None:
        self._free, self.place = free, free.pop()

    def __del__(self) -> None:
        self._free.append(self.place)


Pages = list[Page]
"""The pages of one sequence, in order."""


def capacity_for(pages: int) -> int:
    """The pool size for `pages` pages, with 25% headroom. Memory follows the actual tokens, not the most allowed."""
    return pages * 5 // 4 + 1


class KVCache:
    """One pool of pages per layer, grown on demand. Page 0 is no sequence's: a CUDA graph's padding rows use it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pools: dict[int, Pool] = {}
        self.clear()

    def clear(self) -> None:
        """Free the pools' memory. No page that was given out may be used again."""
        self._capacity, self._free, self._copies = 1, list[int](), list[tuple[Page, Page]]()
        self.commit()

    def pool(self, layer: int, keys: Tensor) -> Pool:
        """A layer's pool, which is made on first use, in the shape of its `keys`."""
        if layer not in self._pools:
            self._pools[layer] = Pool(keys, self._capacity)
        return self._pools[layer]

    def new_page(self) -> Page:
        if not self._free:
            before, self._capacity = self._capacity, capacity_for(self._capacity)
            self._free += reversed(range(before, self._capacity))
        return Page(self._free)

    def fork(self, pages: Pages, known: int, length: int) -> Pages:
        """Pages for `length` tokens, of which the first `known` are those in `pages`. The full ones are shared."""
        full = known // PAGE
        forked = [*pages[:full], *(self.new_page() for _ in range(full, math.ceil(length / PAGE)))]
        if known % PAGE:
            self._copies.append((pages[full], forked[full]))
        return forked

    def commit(self) -> None:
        """Make new pages ready for use: grow the pools, and copy the pages that forks could not share."""
        for pool in self._pools.values():
            if len(pool.keys) != self._capacity:
                pool.resize(self._capacity)
        if self._copies:
            places, self._copies = [[page.place for page in pair] for pair in self._copies], []
            sources, targets = to_device(torch.tensor(places), self._device).T
            for pool in self._pools.values():
                pool.copy_pages(sources, targets)

    def cells(self, spans: Sequence[tuple[Pages, range]]) -> tuple[Tensor, Tensor]:
        """The page and the slot of some positions in each of some sequences."""
        cells = []
        for pages, span in spans:
            index, slot = np.divmod(np.arange(span.start, span.stop), PAGE)
            cells.append([np.array([page.place for page in pages])[index], slot])
        places, slots = to_device(torch.from_numpy(np.concatenate(cells, axis=1)), self._device)
        return places, slots


class PageTable:
    """On the device, a row for each live sequence: its next position, then its pages. The host sends only changes."""

    def __init__(self, cache: KVCache, device: torch.device) -> None:
        self._cache, self._device = cache, device
        self._sequences: list[Pages] = []
        self._positions = np.zeros(0, np.int64)
        self._rows = torch.zeros(0, 1, dtype=torch.int64, device=device)

    def add(self, sequences: Collection[Pages], lengths: Sequence[int]) -> None:
        self._widen(max(map(len, sequences)))
        rows = np.zeros((len(sequences), self._rows.shape[1]), np.int64)
        for row, pages, length in zip(rows, sequences, lengths, strict=True):
            row[: 1 + len(pages)] = length, *(page.place for page in pages)
        self._sequences += sequences
        self._positions = np.concatenate([self._positions, lengths])
        self._rows = torch.cat([self._rows, to_device(torch.from_numpy(rows), self._device)])

    def keep(self, rows: list[int], on_device: Tensor) -> None:
        self._sequences, self._positions = [self._sequences[row] for row in rows], self._positions[rows]
        self._rows = self._rows[:, : 1 + max(map(len, self._sequences), default=0)].index_select(0, on_device)

    def advance(self, tokens: Tensor) -> Tensor:
        """Make room for one more token in each sequence. Returns the rows for that step, each with its token first."""
        if len(full := np.flatnonzero(self._positions % PAGE == 0)):
            columns, pages = 1 + self._positions[full] // PAGE, [self._cache.new_page() for _ in full]
            for row, page in zip(full, pages, strict=True):
                self._sequences[row].append(page)
            self._cache.commit()
            self._widen(int(columns.max()))
            changes = np.stack([full, columns, [page.place for page in pages]])
            *where, places = to_device(torch.from_numpy(changes), self._device)
            self._rows.index_put_(where, places)
        inputs = torch.cat([tokens[:, None], self._rows], 1)
        self._rows[:, 0].add_(1)
        self._positions += 1
        return inputs

    def _widen(self, pages: int) -> None:
        if (missing := 1 + pages - self._rows.shape[1]) > 0:
            self._rows = F.pad(self._rows, (0, missing))
