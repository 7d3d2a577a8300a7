"""One file of encoded values in named lists, written in one pass and read through a memory map.

It holds the values, each after its length; each list's offsets; a JSON summary; its offset; and a checksum.
"""

import json
import mmap
import struct
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, TypeVar

import numpy as np

from nemo_aligner.data.codec import Codec

T = TypeVar("T")
_NUMBER = struct.Struct("<Q")
_BLOCK = 1 << 22


class Lazy(Sequence[T]):
    """`read(place)` for each of `places`, when it is asked for. A slice is as lazy."""

    def __init__(self, read: Callable[[int], T], places: Sequence[int] | np.ndarray) -> None:
        self._read, self._places = read, places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        places: Any = self._places[index]
        return Lazy(self._read, places) if isinstance(index, slice) else self._read(int(places))

    def __iter__(self) -> Iterator[T]:
        return (self._read(int(place)) for place in self._places)


class StoreWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self._size, self._checksum = file, 0, 0
        self._lists: dict[str, array[int]] = {}

    def add(self, name: str, encoded: bytes) -> None:
        self._lists.setdefault(name, array("Q")).append(self._size)
        self._write(_NUMBER.pack(len(encoded)) + encoded)

    def finish(self, summary: Any) -> "Store":
        self._write(bytes(-self._size % _NUMBER.size))
        lists = {}
        for name, offsets in self._lists.items():
            lists[name] = len(offsets), self._size
            self._write(np.asarray(offsets, dtype="<u8").data.cast("B"))
        self._write(json.dumps([lists, summary]).encode() + _NUMBER.pack(self._size))
        self.file.write(_NUMBER.pack(self._checksum))
        self.file.flush()
        return Store(self.file)

    def _write(self, data: bytes | memoryview) -> None:
        self.file.write(data)
        self._size, self._checksum = self._size + len(data), zlib.crc32(data, self._checksum)


class Store:
    """It outlives the file object, and the file's name."""

    def __init__(self, file: IO[bytes]) -> None:
        self._map, self._codec = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), Codec()
        end = len(self._map) - 2 * _NUMBER.size
        self._lists, self.summary = json.loads(self._map[_NUMBER.unpack_from(self._map, end)[0] : end])

    def values(self, name: str) -> Sequence[Any]:
        return Lazy(self._read, np.frombuffer(self._map, "<u8", *self._lists.get(name, (0, 0))))

    def _read(self, offset: int) -> Any:
        start = offset + _NUMBER.size
        return self._codec.decode(self._map[start : start + _NUMBER.unpack_from(self._map, offset)[0]])


def is_whole(file: IO[bytes], beat: Callable[[], None]) -> bool:
    """Reads the file and does not map it, so that none of it stays in this process's memory."""
    left, checksum = file.seek(0, 2) - _NUMBER.size, 0
    file.seek(0)
    if left <= 0:
        return False
    while block := file.read(min(left, _BLOCK)):
        left, checksum = left - len(block), zlib.crc32(block, checksum)
        beat()
    return file.read() == _NUMBER.pack(checksum)
