"""Reads the held-out rows, and decides what can be measured on each."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Literal, TypeVar

from nemo_aligner.console import log
from nemo_aligner.data.encode.answers import Answers, Sequences, last_answer
from nemo_aligner.data.held_out import prompt_hash
from nemo_aligner.data.layouts.pairs import is_marked_bad, pair_up
from nemo_aligner.data.layouts.ratings import is_rated, pair_ratings
from nemo_aligner.data.records import NemoChat, Record
from nemo_aligner.data.row_counts import Tally, Unusable, attempt
from nemo_aligner.data.settings import DataSettings
from nemo_aligner.data.splits import Records, Regroup, Rows, split_records, training_records
from nemo_aligner.errors import InputError

T = TypeVar("T")
Kind = Literal["language", "ranking", "regression"]
"""What the evaluated model is: a language model, or one of the two kinds of reward model."""

_TRAINING_ROWS_CHECKED = 100_000


@dataclass(frozen=True)
class HeldOut:
    """The rows to evaluate on."""

    name: str
    records: Sequence[Record]
    files: Sequence[str]
    regroup: Regroup
    texts_are_prompts: bool
    """Whether `text` rows are prompts, as in the online methods. Otherwise the whole text is an answer, as in SFT."""

    @classmethod
    def read(
        cls, data: DataSettings, given: Rows | None, most: int | None, kind: Kind, texts_are_prompts: bool
    ) -> "HeldOut":
        """Read the rows. Rated answers to a prompt become a pair, unless a regression model is measured on each.

        For a reward model, so do adjacent `text` rows without labels.
        """
        split = min((name for name in data.data_prefix if name.startswith("validation")), default="validation")
        if given is not None or split in data.data_prefix:
            records = Records.open(data, split, {} if given is None else {split: given}, blends=False)
        elif data.held_out_share() and "train" in data.data_prefix:
            records = split_records(data, {})[split]
        else:
            raise InputError(
                "no rows were given, and --model is not from a run with validation data; pass --input FILE"
            )
        regroups: dict[Kind, Regroup] = {"language": iter, "ranking": _in_pairs, "regression": _labelled_or_in_pairs}
        found = list(islice(records.grouped(regroup := regroups[kind]), most))
        if kind == "language":
            found = list(pair_ratings(found, keeps_ties=True))
        name = ", ".join(map(records.describe, records.sources))
        return cls(name, found, [origin.name for origin in records.origins], regroup, texts_are_prompts)

    def has_prompt(self, record: Record) -> bool:
        return self.texts_are_prompts if record.layout == "text" else bool(record.prompt) and not record.tokenized

    def has_answer(self, record: Record) -> bool:
        """Whether the record has an answer to compute the loss on. One that is marked bad does not count."""
        if isinstance(chat := record.prompt, NemoChat):
            return any(turn.text and turn.speaker != chat.mask for turn in chat.turns) and bool(chat.turns[-1].text)
        if record.answer is None:
            return not self.texts_are_prompts if record.layout == "text" else bool(record.tokenized)
        return record.rejected is not None or not is_marked_bad(record.row)

    def convert(
        self, what: str, wanted: Callable[[Record], bool], convert: Callable[[Record], T]
    ) -> tuple[dict[int, T], Tally]:
        """Convert the `wanted` records. Returns the results by record index, and a tally of the unusable ones."""
        kept, tally = {}, Tally(what, self.name)
        for index, record in enumerate(self.records):
            if wanted(record):
                tally.count(record, outcome := attempt(convert, record))
                if not isinstance(outcome, Unusable):
                    kept[index] = outcome
        return kept, tally

    def count_trained_on(self, training: DataSettings) -> int:
        """Count the held-out rows whose prompt is also in the run's training files. Nothing is tokenised."""
        own = list(map(prompt_hash, self.records))
        unseen, count = set(own), 0
        try:
            records = training_records(training, {})
            if records and "validation" not in training.data_prefix and training.held_out_share():
                records, _ = records.divided(training.held_out_share())
            trained = records.grouped(self.regroup) if records else ()
            for count, record in enumerate(islice(trained, _TRAINING_ROWS_CHECKED), 1):  # noqa: B007
                unseen.discard(prompt_hash(record))
        except InputError as error:
            log.warning("cannot check whether the run trained on these rows: %s", error)
        if count == _TRAINING_ROWS_CHECKED:
            log.info("only the run's first %d training rows were searched for these prompts", count)
        return sum(prompt not in unseen for prompt in own)


def has_labels(record: Record) -> bool:
    return record.rejected is None and (is_rated(record) or "label" in record.row.fields)


def _labelled_or_in_pairs(records: Iterable[Record]) -> Iterator[Record]:
    for are_labelled, group in groupby(records, has_labels):
        yield from (iter if are_labelled else _in_pairs)(group)


def _in_pairs(records: Iterable[Record]) -> Iterator[Record]:
    def checked(record: Record) -> Record:
        """Refuse a row that cannot be part of a pair. Unlabelled `text` rows pair up in twos, as in NeMo-Aligner."""
        is_side = record.layout == "text" and "label" not in record.row.fields
        if record.rejected is None and not record.unusable and not is_side:
            raise record.row.error(
                "a reward model is evaluated on pairs, and a regression model on labels too; give "
                "prompt/chosen/rejected rows"
            )
        return record

    return pair_up(map(checked, pair_ratings(records)), by_label=False)


def report(tallies: Iterable[Tally]) -> None:
    """Log the tallies. Raise only if no row is usable for any measurement."""
    counted = [tally for tally in tallies if tally.layouts]
    if not counted:
        raise InputError("the rows have no good answers to take a loss on, and no responses are sampled for them")
    max(counted, key=lambda tally: tally.kept).require_some()
    for tally in counted:
        tally.report()


def prompt_of(record: Record) -> Hashable:
    """A key that is equal for rows with the same prompt. A row with no separate prompt is keyed by its content."""
    if isinstance(chat := record.prompt, NemoChat):
        return chat.system, chat.turns if chat.turns[-1].speaker == chat.mask else chat.turns[:-1]
    if record.tokenized:
        return tuple(tuple(each.ids) for each in record.tokenized)
    return repr(record.prompt or (record.answer, record.rejected))


@dataclass(frozen=True)
class Answered:
    """An encoded answer and any rejected one. A packed row gives several of these."""

    prompt: Hashable
    answer: Sequences
    rejected: Sequences | None = None

    @classmethod
    def all_of(cls, answers: Answers, record: Record) -> list["Answered"]:
        def of(answer: Sequences) -> Answered:
            by_ids = record.tokenized or not record.prompt
            return cls(last_answer(answer[-1]).prompt.tobytes() if by_ids else prompt_of(record), answer)

        if record.rejected is not None or (record.tokenized and record.tokenized[0].reward is not None):
            return [replace(of(chosen), rejected=rejected) for chosen, rejected, _ in answers.pairs(record)]
        samples = answers.supervised(record)
        return [of([each]) for each in samples] if record.tokenized else [of(samples)]
