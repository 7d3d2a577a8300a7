"""Where a split's records come from. Files are read anew on each pass, so their rows are never all in memory."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from nemo_aligner.data.blend import weights_and_files
from nemo_aligner.data.dataset import Rows
from nemo_aligner.data.files import chunk_files, given_rows, opened, read_rows
from nemo_aligner.data.layouts import Layouts
from nemo_aligner.data.records import Record, Row
from nemo_aligner.data.settings import DataSettings
from nemo_aligner.errors import InputError


@dataclass(frozen=True)
class Origin:
    """A file, or rows that have to be held: those given in Python, and those of a pipe, which is read once."""

    name: str
    held: Sequence[Row] | None = None

    @classmethod
    def file(cls, name: str) -> "Origin":
        return cls(name, None if os.path.isfile(os.path.expanduser(name)) else list(read_rows(name)))

    def rows(self) -> Iterator[Row]:
        return read_rows(self.name) if self.held is None else iter(self.held)

    def stamp(self) -> tuple[int, ...]:
        with opened(self.name) as file:
            status = os.fstat(file.fileno())
        return status.st_ino, status.st_size, status.st_mtime_ns

    def content_hash(self, beat: Callable[[], None]) -> str:
        digest = hashlib.sha256()
        with opened(self.name) as file:
            while block := file.read(1 << 22):
                digest.update(block)
                beat()
        return digest.hexdigest()


@dataclass(frozen=True)
class Source:
    """What is counted and, in a blend, weighed as one."""

    name: str
    origins: Sequence[Origin]
    weight: float | None = None


class Records:
    """A split's records, which can be gone through any number of times."""

    def __init__(self, settings: DataSettings, split: str, given: Mapping[str, Rows], blends: bool) -> None:
        self.layouts = Layouts(settings)
        weights, files = weights_and_files(settings.data_prefix.get(split, []))
        chunks = settings.n_chunks.get(split) if isinstance(settings.n_chunks, dict) else settings.n_chunks

        def source(patterns: Sequence[str], weight: float | None = None) -> Source:
            origins = [Origin.file(file) for pattern in patterns for file in chunk_files(pattern, chunks)]
            return Source(", ".join(patterns), origins, weight)

        if split in given:
            name = f"the {split} rows"
            self.sources = [Source(name, [Origin(name, list(given_rows(given[split], split)))])]
        elif weights and blends:
            self.sources = [source([file], weight) for file, weight in zip(files, weights, strict=True)]
        else:
            self.sources = [source(files)]
        self.origins = [origin for each in self.sources for origin in each.origins]

    def __iter__(self) -> Iterator[Record]:
        return (record for source in self.sources for _, record in self.of(source))

    def of(self, source: Source) -> Iterator[tuple[Origin, Record]]:
        row = None
        for origin in source.origins:
            for row in origin.rows():
                yield origin, self.layouts.read(row)
        if row is None:
            raise InputError(f"there are no rows in {source.name}")


def training_records(settings: DataSettings, given: Mapping[str, Rows], split: str = "train") -> Records | None:
    return Records(settings, split, given, blends=True) if split in given or settings.data_prefix.get(split) else None
