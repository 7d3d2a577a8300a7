"""A pretrained model before it is loaded: its files and architecture, and a reader for any part of its weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Literal

import torch
from torch import Tensor

from nemo_aligner.errors import InputError
from nemo_aligner.models.decoder.base import Stage
from nemo_aligner.models.decoder.spec import DecoderSpec
from nemo_aligner.models.families import read_spec
from nemo_aligner.models.families.base import Family
from nemo_aligner.models.files import ModelFiles, open_weights
from nemo_aligner.models.info import ModelInfo
from nemo_aligner.models.spec import BIAS_KEY, Implementation, ModelSpec
from nemo_aligner.parallel.mesh import Mesh
from nemo_aligner.parallel.pieces import Part, Piece
from nemo_aligner.seeds import derive_seed

ROWS_AT_A_TIME = 4096
"""How many rows of an embedding are converted to a higher precision at once."""

PartReader = Callable[[Part], Tensor]


class DerivedFiles(ModelFiles, ABC):
    """A model whose weights are computed from other files, as an adapter's are."""

    @abstractmethod
    def source(self, implementation: Implementation, longest: int | None) -> "ModelSource":
        """Open the model. The result has a `stored_reader`."""


@dataclass(frozen=True)
class ModelSource:
    files: ModelFiles
    family: Family
    spec: ModelSpec
    stored_spec: ModelSpec
    """The architecture in the files, before the model gets a new head, tokens or adapters."""
    head_seed: int | None = None
    """If set, the scalar head is drawn from this seed and not read."""
    added: Mapping[str, Tensor] = field(default_factory=dict)
    """Start values that the model's files do not hold: adapters, and a head that came with them."""
    added_tokens: frozenset[int] = frozenset()
    """The ids of `model.data.added_tokens`, whether or not the tokenizer had them before."""
    new_rows: range = range(0)
    """The ids that the model's own tokenizer lacks. Their rows start as the mean of the rows before them."""
    stored_reader: Callable[[], PartReader] | None = None
    """For `DerivedFiles`, what stands in for the weight files."""

    @classmethod
    def open(
        cls, files: ModelFiles, implementation: Implementation = "auto", longest: int | None = None
    ) -> "ModelSource":
        """`longest` is the most tokens that any sequence will have, if that is known."""
        if isinstance(files, DerivedFiles):
            return files.source(implementation, longest)
        if implementation != "transformers":
            try:
                family, spec = read_spec(files.name, files.raw_config, files.config)
                return cls(files, family, spec, spec)
            except InputError:
                if implementation == "native" or files.megatron_weights:
                    raise
        files.check_loadable()
        from nemo_aligner.models.transformers.family import open_model  # it imports much of Transformers

        try:
            other_family, other_spec = open_model(files.raw_config, files.config, longest)
        except InputError as error:
            raise InputError(f"{files.name}: {error}") from None
        return cls(files, other_family, other_spec, other_spec)

    @classmethod
    def language_model(
        cls, files: ModelFiles, implementation: Implementation = "auto", longest: int | None = None
    ) -> "ModelSource":
        source = cls.open(files, implementation, longest)
        if source.spec.scalars:
            raise InputError(f"{files.name} is a reward model or classifier, but a language model is needed here")
        return source

    @cached_property
    def info(self) -> ModelInfo:
        return self.spec.info()

    @property
    def has_grown(self) -> bool:
        """Whether added tokens have made the embedding larger than it is in the files."""
        return self.spec.vocab_size != self.stored_spec.vocab_size

    def without_scalar_bias(self) -> "ModelSource":
        return replace(self, spec=replace(self.spec, scalar_bias=False))

    def with_new_head(self, scalars: int, seed: int) -> "ModelSource":
        return replace(self, spec=replace(self.spec, scalars=scalars, scalar_bias=False), head_seed=seed)

    def with_quantization(self, quantization: Literal["nf4"] | None) -> "ModelSource":
        return replace(self, spec=replace(self.spec, quantization=quantization))

    def tuned_spec(self, user: str) -> DecoderSpec:
        """The spec, for a `user` that knows only the tuned decoder's architectures, such as the Megatron engine."""
        if not isinstance(self.spec, DecoderSpec):
            raise InputError(
                f"{user} needs a model that the tuned decoder runs, but {self.files.name} runs on Transformers' code. "
                "See docs/start/models.md"
            )
        return self.spec

    def stage(self, mesh: Mesh, dtype: torch.dtype, lender: Stage | None = None) -> Stage:
        """Build this rank's part of the model, with uninitialised weights."""
        return self.family.stage(self.spec, mesh, dtype, lender)

    def load(self, pieces: Iterable[Piece], stage: Stage | None = None) -> None:
        """Fill `pieces` with their start values, and the quantised weights of `stage` too."""
        read = self.part_reader()
        for piece in pieces:
            piece.data.copy_(read(piece.part))
        for weight in stage.weights() if stage else ():
            if weight.quantized:
                weight.quantized.load(read)

    def reader(self) -> Callable[[str], Tensor]:
        """A function from a tensor's name to its whole value at the start of a run."""
        read, shapes = self.part_reader(), self.spec.shapes()
        return lambda name: read(Part.of(name, shapes[name]))

    def part_reader(self) -> PartReader:
        """A function that reads a part of a tensor. The files stay mapped while it lives."""
        pretrained = self.files.megatron_weights or (self.stored_reader or self._transformers_weights)()
        grown = {f"{table}.weight" for table in self.spec.tables() if self.new_rows}
        read_grown = self._with_new_rows(pretrained)

        def read(part: Part) -> Tensor:
            if part.name in self.added:
                return self.added[part.name][part.slices]
            if part.name == "score.weight" and self.head_seed is not None:
                generator = torch.Generator().manual_seed(derive_seed(self.head_seed, part.name))
                # Small weights, so that the outputs start near 0.
                drawn = torch.randn(part.shape, generator=generator) * 0.1 / part.shape[1] ** 0.5
                return drawn[part.slices]
            return read_grown(part) if part.name in grown else pretrained(part)

        return read

    def _with_new_rows(self, pretrained: PartReader) -> PartReader:
        """Reads a part of the embedding or the head. Any rank that has a new row reads the whole table for its mean."""
        shape, new = self.stored_spec.shapes()["embed.weight"], self.new_rows

        @cache
        def mean(name: str) -> Tensor:
            blocks = pretrained(Part.of(name, shape, range(new.start))).split(ROWS_AT_A_TIME)
            return torch.stack([block.double().sum(0) for block in blocks]).sum(0) / new.start

        def read(part: Part) -> Tensor:
            rows, columns = part.slices
            stored = pretrained(Part.of(part.name, shape, range(shape[0])[rows]))[:, columns]
            if rows.stop <= new.start:
                return stored
            values = torch.cat([stored, stored.new_empty(part.size[0] - len(stored), part.size[1])])
            values[max(new.start - rows.start, 0) : max(new.stop - rows.start, 0)] = mean(part.name)[columns]
            return values

        return read

    def _transformers_weights(self) -> PartReader:
        stored = {name: tensor for path in self.files.weight_files() for name, tensor in open_weights(path).items()}
        if "score.bias" in stored and not self.files.raw_config.get(BIAS_KEY):
            raise InputError(
                f"{self.files.name} holds the tensor score.bias, which the model in its config.json has no place for"
            )
        return self.family.reader(self.spec, stored, self.files.name)
