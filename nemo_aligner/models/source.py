"""A pretrained model that our decoder can run, and reading a rank's pieces from its files."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nemo_aligner.errors import InputError
from nemo_aligner.models.families import FAMILIES
from nemo_aligner.models.families.base import Family, require
from nemo_aligner.models.hub import ModelFiles, open_weights
from nemo_aligner.models.spec import ModelSpec, is_adapter
from nemo_aligner.parallel.pieces import Piece
from nemo_aligner.seeds import derive_seed

# Heads that a role may replace, and buffers that older Transformers versions saved.
_NOT_NEEDED = ("lm_head.weight", "score.weight", ".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


@dataclass(frozen=True)
class ModelSource:
    files: ModelFiles
    family: Family
    spec: ModelSpec
    head_seed: int | None = None
    """If set, the scalar head is drawn from this seed and not read."""
    added: Mapping[str, Tensor] = field(default_factory=dict)
    """Start values that the model's files do not hold: adapters, and a head that came with them."""

    @classmethod
    def open(cls, files: ModelFiles) -> "ModelSource":
        try:
            require("model_type", files.raw_config.get("model_type"), FAMILIES)
            family = FAMILIES[files.raw_config["model_type"]]
            architecture = (files.raw_config.get("architectures") or [family.language_class])[0]
            require("architectures", architecture, [family.language_class, family.classifier_class])
            for option in ("quantization_config", "auto_map"):
                require(option, files.raw_config.get(option), [None])
            config = files.config()
            spec = family.read_config(config)
        except InputError as error:
            raise InputError(f"{files.name}: {error}") from None
        return cls(files, family, replace(spec, scalars=config.num_labels * (architecture == family.classifier_class)))

    @classmethod
    def language_model(cls, files: ModelFiles) -> "ModelSource":
        source = cls.open(files)
        if source.spec.scalars:
            raise InputError(f"{files.name} is a reward model or classifier, but a language model is needed here")
        return source

    def with_new_head(self, scalars: int, seed: int) -> "ModelSource":
        return replace(self, spec=replace(self.spec, scalars=scalars), head_seed=seed)

    def load(self, pieces: Iterable[Piece]) -> None:
        read = self.reader()
        for piece in pieces:
            piece.data.copy_(read(piece.part.name)[piece.part.slices])

    def reader(self) -> Callable[[str], Tensor]:
        """Our name -> the whole tensor at the start of a run. The files stay mapped as long as the result lives."""
        stored = {name: tensor for path in self.files.weight_files() for name, tensor in open_weights(path).items()}
        shapes = self.spec.shapes()
        self._refuse_unused(stored)
        return lambda name: self.added[name] if name in self.added else self._whole(name, shapes[name], stored)

    def fingerprint(self) -> str:
        """Tells the pretrained weights from others, by a few values of each tensor."""
        digest, read = hashlib.sha256(), self.reader()
        for name in self.spec.shapes():
            if not is_adapter(name) and name != "score.weight":
                digest.update(torch.atleast_2d(read(name))[-2:, -256:].float().numpy().tobytes())
        return digest.hexdigest()

    def _refuse_unused(self, tensors: dict[str, Tensor]) -> None:
        """A tensor that we would ignore belongs to a feature that we would silently leave out."""
        prefix, name = self.family.prefix, self.files.name
        used = {self.family.locate(own).name.removeprefix(prefix) for own in self.spec.shapes() if not is_adapter(own)}
        for stored in tensors:
            if stored.removeprefix(prefix) not in used and not stored.endswith(_NOT_NEEDED):
                raise InputError(
                    f"{name} holds the tensor {stored}, which the model in its config.json has no place for"
                )
        head = tensors.get("lm_head.weight")
        if head is not None and self.spec.tied and not self.spec.scalars:
            embedding = self._whole("embed.weight", self.spec.shapes()["embed.weight"], tensors)
            if not head[:64].equal(embedding[:64]):
                raise InputError(
                    f"lm_head.weight of {name} differs from its embedding; set tie_word_embeddings to false"
                )

    def _whole(self, name: str, shape: tuple[int, ...], tensors: dict[str, Tensor]) -> Tensor:
        if name == "score.weight" and self.head_seed is not None:
            generator = torch.Generator().manual_seed(derive_seed(self.head_seed, name))
            return torch.randn(shape, generator=generator) * 0.1 / shape[1] ** 0.5  # outputs start near 0
        stored = self.family.locate(name)
        tensor = tensors.get(stored.name, tensors.get(stored.name.removeprefix(self.family.prefix)))
        if tensor is None:
            raise InputError(f"the weights of {self.files.name} lack the tensor {stored.name}")
        joined = tensor.T if stored.transposed else tensor
        if tuple(joined.shape) != (shape[0] * stored.slots, *shape[1:]):
            raise InputError(
                f"{stored.name} in {self.files.name} has the shape {list(tensor.shape)}, which does not fit config.json"
            )
        return joined.chunk(stored.slots)[stored.slot]
