"""Turning a split's records into training items, with one rule for rows that cannot be used."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from nemo_aligner.batch.sample import Ints, ints
from nemo_aligner.console import log
from nemo_aligner.data.blend import Share
from nemo_aligner.data.records import NO_TEXT, Record
from nemo_aligner.data.settings import DataSettings
from nemo_aligner.errors import InputError

Item = TypeVar("Item")
Rows = Sequence[Mapping[str, Any]]


class Unusable(Exception):
    """A well-formed row that cannot be trained on. It is dropped and counted under this reason."""


@dataclass(frozen=True)
class Dataset(Generic[Item]):
    items: Sequence[Item]
    """Those of files are decoded on each access, so they are never all in memory."""
    fingerprint: str
    """Of the rows that were kept, in their order."""
    shares: Sequence[Share] = ()
    """In a blend, each file's items and weight."""
    origins: dict[str, str] = field(default_factory=dict)
    """By file: how many of its rows were kept, and a hash of them."""
    labels: Counter[str] = field(default_factory=Counter)
    """How often `Splits.prepare`'s `labels` gave each."""
    specimens: Sequence[Record] = ()
    """The first record with each layout and set of fields. What asks only which fields rows have can ask these."""


@dataclass
class Tally:
    """What became of the records of a file, or of several."""

    split: str
    name: str
    kept: int = 0
    layouts: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, tuple[int, str]] = field(default_factory=dict)
    """By reason: how many, and the place of the first."""
    noted: dict[str, tuple[int, str]] = field(default_factory=dict)
    """The same for the notes on rows that were kept."""

    def count(self, record: Record, outcome: object) -> None:
        self.layouts[record.layout] = self.layouts.get(record.layout, 0) + 1
        if isinstance(outcome, Unusable):
            add_place(self.dropped, str(outcome), record.row.where)
            return
        self.kept += 1
        for remark in record.row.notes:
            add_place(self.noted, remark, record.row.where)

    def require_some(self) -> None:
        if not self.kept:
            raise InputError(f"no row of {self.name} is usable: {'. '.join(counts(self.dropped)) or 'there are none'}")

    def report(self) -> None:
        rows, is_mixed = sum(self.layouts.values()), len(self.layouts) > 1
        layouts = ", ".join(f"{count} {name}" if is_mixed else name for name, count in self.layouts.items())
        log.info("%s: %d of %d rows from %s, read as %s", self.split, self.kept, rows, self.name, layouts)
        for verb, places in (("dropped", self.dropped), ("kept", self.noted)):
            for reason in counts(places):
                log.warning("%s: %s %s", self.split, verb, reason)


def add_place(places: dict[str, tuple[int, str]], reason: str, where: str) -> None:
    rows, first = places.get(reason, (0, where))
    places[reason] = rows + 1, first


def counts(places: Mapping[str, tuple[int, str]]) -> list[str]:
    return [f"{rows} {reason}; the first is {first}" for reason, (rows, first) in places.items()]


def attempt(convert: Callable[[Record], Item], record: Record) -> Item | Unusable:
    if record.unusable:
        return Unusable(record.unusable)
    try:
        return convert(record)
    except Unusable as unusable:
        return unusable


def usable(
    split: str, name: str, records: Iterable[Record], convert: Callable[[Record], Item]
) -> list[tuple[Record, Item]]:
    """The records that convert, with their items. The others are counted and reported."""
    kept, tally = [], Tally(split, name)
    for record in records:
        tally.count(record, outcome := attempt(convert, record))
        if not isinstance(outcome, Unusable):
            kept.append((record, outcome))
    tally.require_some()
    tally.report()
    return kept


class LengthRule:
    """Applies `model.data.overlong` and `min_seq_length`."""

    def __init__(self, settings: DataSettings, limit: int, vocab_size: int) -> None:
        self.settings, self.limit, self.vocab_size = settings, limit, vocab_size

    def identity(self) -> object:
        """The settings are in every cache key."""
        return self.limit, self.vocab_size

    def fit(self, record: Record, ids: Sequence[int], keep_end: bool = False) -> Ints:
        if not ids:
            raise Unusable(NO_TEXT)
        if len(ids) < self.settings.min_seq_length:
            raise Unusable(f"shorter than model.data.min_seq_length={self.settings.min_seq_length}")
        check_vocabulary(record, ids, self.vocab_size)
        if len(ids) > self.limit:
            advice = "raise model.encoder_seq_length or set model.data.overlong=truncate"
            if self.settings.overlong == "error":
                raise record.row.error(f"{len(ids)} tokens, over the limit of {self.limit}; {advice}")
            if self.settings.overlong == "drop":
                raise Unusable(f"longer than {self.limit} tokens ({advice})")
            record.row.note(f"over {self.limit} tokens, which are truncated")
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
