"""A run's training and validation sets, tokenised once and then mapped from the cache."""

import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

from nemo_aligner.console import log
from nemo_aligner.data.cache import Entry, cache_folder
from nemo_aligner.data.codec import Unstorable
from nemo_aligner.data.conversion import Conversion, Prepared
from nemo_aligner.data.dataset import Dataset, Item, Rows
from nemo_aligner.data.identity import key_of
from nemo_aligner.data.pulse import Pulse
from nemo_aligner.data.records import Record
from nemo_aligner.data.settings import DataSettings
from nemo_aligner.data.sources import Regroup, split_records
from nemo_aligner.errors import InputError

# These choose the rows, their order or their place, and have no say in what a row becomes.
_NOT_IN_ITEMS = {
    *("data_prefix", "validation_share", "splits_string", "n_chunks", "index_mapping_dir"),
    *("shuffle", "sample", "drop_last", "validation_drop_last", "validation_shuffle", "validation_batch_size"),
}


class Preparer:
    """One for all of a run's data, since what a record's conversion changes depends on those before it."""

    def __init__(
        self,
        settings: DataSettings,
        identity: Callable[[], Any] = lambda: None,
        state: Callable[[], Any] = lambda: None,
        pulse: Pulse | None = None,
        watch: Callable[[str, Record, Any], None] | None = None,
    ) -> None:
        """`identity` is what decides the items, besides the files and the functions. `state` is what they change.

        `watch` sees each usable record with its split and its item, so with it nothing comes from the cache.
        """
        self.state, self.pulse, self._watch = state, pulse or Pulse(), watch
        self._identity, self._settings = identity, settings.model_dump_json(exclude=_NOT_IN_ITEMS)
        self._folder, self._earlier = cache_folder(settings.index_mapping_dir), list[str]()

    def prepare(self, conversion: Conversion[Item]) -> Dataset[Item]:
        """Collective."""
        with self.pulse.together():
            prepared = _watched(conversion, self._watch) if self._watch else self._prepare(conversion)
        self._earlier += [prepared.dataset.fingerprint, json.dumps(list(map(asdict, prepared.tallies)))]
        for tally in prepared.tallies:
            tally.report()
        return prepared.dataset

    def _prepare(self, conversion: Conversion[Item]) -> Prepared[Item]:
        origins = conversion.records.origins
        if not all(origin.is_cached for origin in origins):
            return conversion.run(None)
        stamps = [origin.stamp() for origin in origins]
        try:
            entry = Entry(self._folder, self._key(conversion), self.pulse.beat)
            if prepared := _mapped(entry, conversion):
                return prepared
            with entry.locked(conversion.split):
                if prepared := _mapped(entry, conversion):
                    return prepared
                if entry.path.exists():
                    log.warning("%s is damaged or out of date, and is written again", entry.path)
                with entry.staged() as file:
                    prepared = conversion.run(file)
                    if prepared.is_stored and stamps == [origin.stamp() for origin in origins]:
                        entry.publish()
                return prepared
        except Unstorable as what:
            log.warning("%s: it is tokenised by %s, so it cannot be cached", conversion.split, what)
        except OSError as error:
            log.warning(
                "%s: cannot write to the cache %s (%s), so every rank tokenises into a temporary file; set "
                "model.data.index_mapping_dir to another folder",
                *(conversion.split, self._folder, error.strerror),
            )
        with tempfile.TemporaryFile() as file:
            return conversion.run(file)

    def _key(self, conversion: Conversion[Any]) -> str:
        files = [
            (source.name, source.weight, [(each.name, each.content_hash(self.pulse.beat)) for each in source.origins])
            for source in conversion.records.sources
        ]
        functions = conversion.convert, conversion.regroup, conversion.labels
        held_out = conversion.records.held_out
        rows = conversion.split, files, held_out and (held_out.share, held_out.inside)
        return key_of(rows, self._settings, self._earlier, self._identity(), *functions)


def _watched(conversion: Conversion[Item], watch: Callable[[str, Record, Item], None]) -> Prepared[Item]:
    def convert(record: Record) -> Item:
        watch(conversion.split, record, item := conversion.convert(record))
        return item

    with tempfile.TemporaryFile() as file:
        return replace(conversion, convert=convert).run(file)


def _mapped(entry: Entry, conversion: Conversion[Item]) -> Prepared[Item] | None:
    store = entry.open()
    try:
        return conversion.replay(store) if store else None
    except Unstorable:  # it names a class that this process does not have
        return None


class Splits:
    """The records of a run's training and validation sets, from files or from rows given in Python."""

    def __init__(
        self,
        settings: DataSettings,
        given: Mapping[str, Rows],
        required: str = "train",
        preparer: Preparer | None = None,
    ) -> None:
        self.preparer = preparer or Preparer(settings)
        self.records = split_records(settings, given, blended=required)
        if required not in self.records:
            raise InputError("no training data was given; pass --train FILE")

    def prepare(
        self,
        convert: Callable[[Record], Item],
        regroup: Regroup = iter,
        labels: Callable[[Item], Iterable[str]] = lambda item: (),
    ) -> dict[str, Dataset[Item]]:
        """Collective. `labels` are counted in `Dataset.labels`, which saves going through the items on every start."""
        state, beat = self.preparer.state, self.preparer.pulse.beat
        return {
            split: self.preparer.prepare(Conversion(split, records, convert, regroup, labels, state, beat))
            for split, records in self.records.items()
        }
