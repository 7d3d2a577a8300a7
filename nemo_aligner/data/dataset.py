"""Turning a split's records into training items, with one rule for rows that cannot be used."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from nemo_aligner.batch.sample import Ints, ints
from nemo_aligner.console import log
from nemo_aligner.data.blend import Share, weights_and_files
from nemo_aligner.data.files import chunk_files, given_rows, read_rows
from nemo_aligner.data.layouts import Layouts
from nemo_aligner.data.records import Record, Row
from nemo_aligner.data.settings import DataSettings
from nemo_aligner.errors import InputError

Item = TypeVar("Item")
Rows = Sequence[Mapping[str, Any]]


class Unusable(Exception):
    """A well-formed row that cannot be trained on. It is dropped and counted under this reason."""


@dataclass(frozen=True)
class Dataset(Generic[Item]):
    items: Sequence[Item]
    fingerprint: str
    """Of the rows that were kept, in their order."""
    shares: Sequence[Share] = ()
    """In a blend, each file's items and weight."""
    origins: dict[str, str] = field(default_factory=dict)
    """By file: how many of its rows were kept, and a hash of them."""


class Splits:
    """The records of a run's training and validation sets, from files or from rows given in Python."""

    def __init__(self, settings: DataSettings, given: Mapping[str, Rows], required: str = "train") -> None:
        layouts = Layouts(settings)
        self._sources: dict[str, list[_Source]] = {}
        for split in sorted({*settings.data_prefix, *given} - {"test"}):
            weights, files = weights_and_files(settings.data_prefix.get(split, []))
            chunks = settings.n_chunks.get(split) if isinstance(settings.n_chunks, dict) else settings.n_chunks
            named: list[tuple[str, Iterator[Row], float | None]]
            if split in given:
                named = [(f"the {split} rows", given_rows(given[split], split), None)]
            elif weights and split == required:
                named = [(file, _read([file], chunks), weight) for file, weight in zip(files, weights, strict=True)]
            else:
                named = [(", ".join(files), _read(files, chunks), None)]
            self._sources[split] = [
                _Source(name, list(map(layouts.read, rows)), weight) for name, rows, weight in named
            ]
            if empty := [source.name for source in self._sources[split] if not source.records]:
                raise InputError(f"there are no rows in {empty[0]}")
        if required not in self._sources:
            raise InputError("no training data was given; pass --train FILE")
        self.records = {
            split: [r for each in sources for r in each.records] for split, sources in self._sources.items()
        }

    def prepare(
        self,
        convert: Callable[[Record], Item],
        regroup: Callable[[list[Record]], Iterable[Record]] = lambda records: records,
    ) -> dict[str, Dataset[Item]]:
        datasets = {}
        for split, sources in self._sources.items():
            items: list[Item] = []
            digest, shares, origins = hashlib.sha256(), [], {}
            for source in sources:
                kept = usable(split, source.name, list(regroup(source.records)), convert)
                own = hashlib.sha256()
                for record, item in kept:
                    items.append(item)
                    digest.update(text := json.dumps(dict(record.row.fields), sort_keys=True, default=str).encode())
                    own.update(text)
                origins[source.name] = f"{len(kept)} rows, hash {own.hexdigest()[:12]}"
                if source.weight:
                    shares.append(Share(len(kept), source.weight))
                    digest.update(repr(shares[-1]).encode())
            datasets[split] = Dataset(items, digest.hexdigest(), shares, origins)
        return datasets


class _Source(NamedTuple):
    name: str
    records: list[Record]
    weight: float | None


def _read(files: Sequence[str], chunks: int | None) -> Iterator[Row]:
    return (row for pattern in files for file in chunk_files(pattern, chunks) for row in read_rows(file))


def usable(
    split: str, name: str, records: Sequence[Record], convert: Callable[[Record], Item]
) -> list[tuple[Record, Item]]:
    """The records that convert, with their items. The others are counted and reported."""
    kept = []
    dropped: dict[str, list[str]] = {}
    for record in records:
        try:
            kept.append((record, convert(record)))
        except Unusable as unusable:
            dropped.setdefault(str(unusable), []).append(record.row.where)
    reasons = [f"{len(places)} {reason}; the first is {places[0]}" for reason, places in dropped.items()]
    if not kept:
        raise InputError(f"no row of {name} is usable: {'. '.join(reasons) or 'there are none'}")
    layouts = ", ".join(Counter(record.layout for record in records))
    log.info("%s: %d of %d rows from %s, read as %s", split, len(kept), len(records), name, layouts)
    for reason in reasons:
        log.warning("%s: dropped %s", split, reason)
    return kept


class LengthRule:
    """Applies `model.data.overlong` and `min_seq_length`."""

    def __init__(self, settings: DataSettings, limit: int, vocab_size: int) -> None:
        self.settings, self.limit, self.vocab_size = settings, limit, vocab_size
        self._has_cut = False

    def fit(self, record: Record, ids: Sequence[int], keep_end: bool = False) -> Ints:
        if not ids:
            raise Unusable("with no text to use")
        if len(ids) < self.settings.min_seq_length:
            raise Unusable(f"shorter than model.data.min_seq_length={self.settings.min_seq_length}")
        check_vocabulary(record, ids, self.vocab_size)
        if len(ids) > self.limit:
            advice = "raise model.encoder_seq_length or set model.data.overlong=truncate"
            if self.settings.overlong == "error":
                raise record.row.error(f"{len(ids)} tokens, over the limit of {self.limit}; {advice}")
            if self.settings.overlong == "drop":
                raise Unusable(f"longer than {self.limit} tokens ({advice})")
            if not self._has_cut:
                log.warning("rows over %d tokens are truncated; the first is %s", self.limit, record.row.where)
            self._has_cut = True
        return ints(ids[-self.limit :] if keep_end else ids[: self.limit])


def check_vocabulary(record: Record, ids: Sequence[int], vocab_size: int) -> None:
    if min(ids) < 0:
        raise record.row.error(f"{min(ids)} is not a token id")
    if max(ids) >= vocab_size and record.tokenized:
        raise record.row.error(
            f"it holds the id {max(ids)}, but the model has {vocab_size}: it is from another vocabulary"
        )
    if max(ids) >= vocab_size:
        raise record.row.error(
            f"the tokenizer gives the id {max(ids)}, but the model has {vocab_size} embeddings; resize them to match"
        )
