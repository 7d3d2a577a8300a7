"""A base model and what training changed in it, presented as the model that the run would export."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from nemo_aligner.data.encode.formats import SAVED_MARKERS
from nemo_aligner.errors import InputError
from nemo_aligner.models.export.hugging_face import config_files
from nemo_aligner.models.files import ModelFiles
from nemo_aligner.models.fingerprint import has_fingerprint
from nemo_aligner.models.info import CARD_KEY
from nemo_aligner.models.lora.adapters import merged_reader
from nemo_aligner.models.nemo.description import config_from
from nemo_aligner.models.small_files import CONFIG, get_json
from nemo_aligner.models.source import DerivedFiles, ModelSource, PartReader
from nemo_aligner.models.spec import Implementation
from nemo_aligner.models.trained.notes import ExportNotes

OpenBase = Callable[[Sequence[str]], ModelFiles]
"""Opens the base that the user named, or else the first of these names that is a model."""


class TrainedFiles(DerivedFiles):
    """Nothing is written to disk. Each rank merges the weights that it reads, in float32.

    A subclass's constructor sets these attributes, and then calls `_describe`.
    """

    base: ModelFiles
    notes: ExportNotes
    _scalars: int
    """The number of outputs of the trained reward head, or 0 if there is none."""

    @abstractmethod
    def _with_tokens(self, base: ModelSource) -> tuple[ModelSource, Any]:
        """The base with the tokens that the run added, and the run's tokenizer."""

    @abstractmethod
    def _with_trained_weights(self, start: ModelSource) -> ModelSource:
        """The model as the run held it, with any adapters still apart."""

    def _describe(self) -> None:
        start, self._tokenizer = self._start("auto", None)
        notes, count = self.notes, start.spec.scalars
        self._tokenizer.chat_template = self._tokenizer.chat_template or notes.chat_template
        if notes.markers:
            self._tokenizer.init_kwargs[SAVED_MARKERS] = notes.markers.model_dump()
        if (pad := notes.config.get("pad_token_id")) is not None:
            self._tokenizer.pad_token = self._tokenizer.convert_ids_to_tokens(pad)
        # A stock classifier keeps its meaning: one logit, or the second minus the first.
        stock = {"attribute_weights": [-1.0, 1.0] if count == 2 else [1 / (count or 1)] * count}
        card = {CARD_KEY: self.base.raw_config.get(CARD_KEY, stock)} if count else {}
        stop_ids = notes.stop_ids or self.base.stop_ids()
        self.small_files = self.base.small_files | config_files(start, torch.float32, stop_ids, card | notes.config)
        self.raw_config, self.tokenizer_location = get_json(self.small_files, CONFIG), self.base.tokenizer_location

    def _start(self, implementation: Implementation, longest: int | None) -> tuple[ModelSource, Any]:
        """The base with the trained model's vocabulary and head. No weights are read."""
        start, tokenizer = self._with_tokens(ModelSource.open(self.base, implementation, longest))
        is_new = self._scalars and (self._scalars, self._has_bias) != (start.spec.scalars, start.spec.scalar_bias)
        return start.with_new_head(self._scalars, 0) if is_new else start, tokenizer

    def _take_head(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self._scalars, self._has_bias = shapes.get("score.weight", [0])[0], "score.bias" in shapes

    def source(self, implementation: Implementation, longest: int | None) -> ModelSource:
        start, _ = self._start(implementation, longest)

        @cache
        def reader() -> PartReader:
            dtype = self.notes.quantized_from
            trained = self._with_trained_weights(start).with_quantization("nf4" if dtype else None)
            read = merged_reader(trained, getattr(torch, dtype or "float32"))
            self.tensor_names = self.base.tensor_names
            return read

        return ModelSource(self, start.family, start.spec, start.spec, stored_reader=reader)

    def _check_base(self, start: ModelSource, fingerprint: str | None) -> None:
        if fingerprint and not has_fingerprint(start, fingerprint):
            raise self.other_base("has other weights than those that it was trained on")

    def other_base(self, problem: str) -> InputError:
        return InputError(f"the base of {self.name}, {self.base.name}, {problem}. {naming_a_base(self.folder)}")

    def config(self) -> Any:
        return config_from(self.raw_config)

    def tokenizer(self) -> Any:
        return copy.deepcopy(self._tokenizer)


def naming_a_base(folder: Path) -> str:
    return f"Name the model that it was trained from, as in {folder}@MODEL"
