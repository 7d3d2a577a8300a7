"""The one pass over a split's records, and what stands in for it when its items are already stored."""

import hashlib
import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import IO, Any, Generic

from nemo_aligner.console import log
from nemo_aligner.data.blend import Share
from nemo_aligner.data.codec import Codec, Unstorable
from nemo_aligner.data.dataset import Dataset, Item, Tally, Unusable, attempt
from nemo_aligner.data.records import Record
from nemo_aligner.data.sources import Records, Regroup, Source
from nemo_aligner.data.store import Store, StoreWriter

_PROGRESS_SECONDS = 30


@dataclass(frozen=True)
class Prepared(Generic[Item]):
    dataset: Dataset[Item]
    tallies: Sequence[Tally]
    is_stored: bool


@dataclass(frozen=True)
class Conversion(Generic[Item]):
    """Converting a record can have effects: a warning, a stop token, a template given to the tokenizer.

    The first record and those that had an effect are stored with the items. A run that maps the items converts these
    again, which has the same effects, and checks that they still give the same items.
    """

    split: str
    records: Records
    convert: Callable[[Record], Item]
    regroup: Regroup
    labels: Callable[[Item], Iterable[str]]
    state: Callable[[], Any]
    """Of everything that `convert` can change."""
    beat: Callable[[], None]

    def run(self, file: IO[bytes] | None) -> Prepared[Item]:
        """Into `file` or, without one, into memory."""
        return _Pass(self, file).run()

    def replay(self, store: Store) -> Prepared[Item] | None:
        """None if the stored items are not what `convert` gives."""
        for record, expected in store.values("effects"):
            self.beat()
            if _digest(attempt(self.convert, record)) != expected:
                return None
        return _from_summary(store.summary, store.values("items"), store.values("specimens"), is_stored=True)


def _digest(outcome: Any) -> str | None:
    try:
        return str(outcome) if isinstance(outcome, Unusable) else hashlib.sha256(Codec().encode(outcome)).hexdigest()
    except Unstorable:
        return None


def _from_summary(summary: Any, items: Sequence[Item], specimens: Sequence[Record], is_stored: bool) -> Prepared[Item]:
    shares, labels = [Share(*share) for share in summary["shares"]], Counter[str](summary["labels"])
    dataset = Dataset(items, summary["fingerprint"], shares, summary["origins"], labels, specimens)
    return Prepared(dataset, [Tally(**tally) for tally in summary["tallies"]], is_stored)


class _Pass(Generic[Item]):
    def __init__(self, conversion: Conversion[Item], file: IO[bytes] | None) -> None:
        self.conversion, self.codec = conversion, Codec()
        self.writer = StoreWriter(file) if file else None
        self.held: dict[str, list[Any]] = {"items": [], "specimens": [], "effects": []}
        self.digest, self.labels = hashlib.sha256(), Counter[str]()
        self.shapes: set[int] = set()
        self.origin, self.origins = "", dict[str, list[Any]]()
        self.messages = 0
        self.before: Any = None
        self.progress_due = time.monotonic() + _PROGRESS_SECONDS

    def run(self) -> Prepared[Item]:
        shares, tallies = [], []
        for source in self.conversion.records.sources:
            tallies.append(tally := Tally(self.conversion.split, self.conversion.records.describe(source)))
            with self._counting_messages():
                for record in self._read(source):
                    self._convert(record, tally)
            tally.require_some()
            if source.weight:
                shares.append(Share(tally.kept, source.weight))
                self.digest.update(repr(shares[-1]).encode())
        summary = {
            "fingerprint": self.digest.hexdigest(),
            "shares": shares,
            "origins": {
                name: f"{rows} rows, hash {own.hexdigest()[:12]}" for name, (rows, own) in self.origins.items()
            },
            "labels": self.labels,
            "tallies": list(map(asdict, tallies)),
        }
        values = self.writer.finish(summary).values if self.writer else self.held.__getitem__
        return _from_summary(summary, values("items"), values("specimens"), is_stored=bool(self.writer))

    def _read(self, source: Source) -> Iterator[Record]:
        for origin, record in self.conversion.records.of(source, self.conversion.regroup, self.conversion.beat):
            self.origin = origin.name
            if self.origin not in self.origins:
                self.origins[self.origin] = [0, hashlib.sha256()]
            if (shape := _shape(record)) not in self.shapes:
                self.shapes.add(shape)
                self._keep("specimens", record)
            yield record

    def _convert(self, record: Record, tally: Tally) -> None:
        outcome = attempt(self.conversion.convert, record)
        after = self.messages, self.conversion.state()
        if self.writer and (after != self.before or not (tally.kept or isinstance(outcome, Unusable))):
            self._keep("effects", (record, _digest(outcome)))
        tally.count(record, outcome)
        if not isinstance(outcome, Unusable):
            self._keep("items", outcome)
            self.labels.update(self.conversion.labels(outcome))
            self.digest.update(text := json.dumps(dict(record.row.fields), sort_keys=True, default=str).encode())
            self.origins[self.origin][0] += 1
            self.origins[self.origin][1].update(text)
        if time.monotonic() > self.progress_due:
            log.info("%s: tokenising, at %s", tally.split, record.row.where)
            self.progress_due = time.monotonic() + _PROGRESS_SECONDS
        self.before = self.messages, after[1]

    def _keep(self, name: str, value: Any) -> None:
        if self.writer:
            try:
                return self.writer.add(name, self.codec.encode(value))
            except Unstorable as what:
                log.warning("%s: %s cannot be cached, so every rank holds all items", self.conversion.split, what)
                store, self.writer = self.writer.finish(None), None
                self.held = {each: list(store.values(each)) for each in self.held}
        self.held[name].append(value)

    @contextmanager
    def _counting_messages(self) -> Iterator[None]:
        """Also those of a rank that does not print, since the rank that does may map what this one stores."""
        level, shown = log.level, log.getEffectiveLevel()

        def count(message: logging.LogRecord) -> bool:
            self.messages += 1
            return message.levelno >= shown

        log.addFilter(count)
        log.setLevel(min(shown, logging.INFO))
        try:
            yield
        finally:
            log.removeFilter(count)
            log.setLevel(level)


def _shape(record: Record) -> int:
    fields = record.row.fields
    inner = (tuple(value) if isinstance(value, Mapping) else value is None for value in fields.values())
    return hash((record.layout, record.answer is None, *fields, *inner))
