"""Turning a split's records into training items, with one rule for rows that cannot be used."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from nemo_aligner.batch.sample import Ints, ints
from nemo_aligner.console import log
from nemo_aligner.data.files import given_rows, read_rows
from nemo_aligner.data.layouts import Layouts
from nemo_aligner.data.records import Record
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


class Splits:
    """The records of a run's training and validation sets, from files or from rows given in Python."""

    def __init__(self, settings: DataSettings, given: Mapping[str, Rows]) -> None:
        layouts = Layouts(settings)
        self.records: dict[str, list[Record]] = {}
        self._sources: dict[str, str] = {}
        for split in sorted({*settings.data_prefix, *given} - {"test"}):
            files = settings.data_prefix.get(split, [])
            rows = given_rows(given[split], split) if split in given else (row for f in files for row in read_rows(f))
            self._sources[split] = f"the {split} rows" if split in given else ", ".join(files)
            self.records[split] = [layouts.read(row) for row in rows]
            if not self.records[split]:
                raise InputError(f"there are no rows in {self._sources[split]}")
        if "train" not in self.records:
            raise InputError("no training data was given; pass --train FILE")

    def prepare(
        self,
        convert: Callable[[Record], Item],
        regroup: Callable[[list[Record]], Iterable[Record]] = lambda records: records,
    ) -> dict[str, Dataset[Item]]:
        return {split: self._prepare(split, list(regroup(rows)), convert) for split, rows in self.records.items()}

    def _prepare(self, split: str, records: list[Record], convert: Callable[[Record], Item]) -> Dataset[Item]:
        items, digest = [], hashlib.sha256()
        dropped: dict[str, list[str]] = {}
        for record in records:
            try:
                items.append(convert(record))
                digest.update(json.dumps(dict(record.row.fields), sort_keys=True, default=str).encode())
            except Unusable as unusable:
                dropped.setdefault(str(unusable), []).append(record.row.where)
        reasons = [f"{len(places)} {reason}; the first is {places[0]}" for reason, places in dropped.items()]
        if not items:
            raise InputError(f"no row of {self._sources[split]} is usable: {'. '.join(reasons)}")
        layouts = ", ".join(Counter(record.layout for record in records))
        log.info(
            "%s: %d of %d rows from %s, read as %s", split, len(items), len(records), self._sources[split], layouts
        )
        for reason in reasons:
            log.warning("%s: dropped %s", split, reason)
        return Dataset(items, digest.hexdigest())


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
    if max(ids) >= vocab_size:
        raise record.row.error(
            f"the tokenizer gives the id {max(ids)}, but the model has {vocab_size} embeddings; resize them to match"
        )
