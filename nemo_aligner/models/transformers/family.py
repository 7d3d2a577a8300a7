"""Opens a model for Transformers' code, and reads and writes its files."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto as auto

from nemo_aligner.console import log
from nemo_aligner.errors import InputError
from nemo_aligner.models.decoder.base import Stage
from nemo_aligner.models.families.base import OLD_BUFFERS, Family, Stored, Tensors, check_tied, lacks, misfit
from nemo_aligner.models.spec import BIAS_KEY, is_scalar_head
from nemo_aligner.models.transformers.dequantize import check_method, dequantized
from nemo_aligner.models.transformers.fallbacks import proved, stays_short
from nemo_aligner.models.transformers.skeleton import Skeleton
from nemo_aligner.models.transformers.spec import TransformersSpec
from nemo_aligner.models.transformers.stage import TransformersStage
from nemo_aligner.models.transformers.storage import Storage, in_loaded_form, in_our_form
from nemo_aligner.parallel.mesh import Mesh
from nemo_aligner.parallel.pieces import Part, Shape

_CLASSIFIER = "ForSequenceClassification"


def open_model(
    raw_config: Mapping[str, Any], load_config: Callable[[], Any], longest: int | None
) -> tuple[Family, TransformersSpec]:
    check_method(raw_config.get("quantization_config"))
    model_class, is_classifier = _class_of(raw_config)
    config = load_config()
    if not isinstance(config, model_class.config_class):  # the text model of a multimodal checkpoint
        config = config.get_text_config()
    spec = _proved_spec(model_class, _Keyed(config), stays_short(config, longest))
    family = TransformersFamily(spec, raw_config.get("quantization_config"))
    if is_classifier:
        spec = replace(spec, scalars=config.num_labels, scalar_bias=bool(raw_config.get(BIAS_KEY)))
    return family, spec


def _class_of(raw_config: Mapping[str, Any]) -> tuple[Any, bool]:
    """Transformers' class for the language model, and whether the files hold a classifier on its backbone."""
    model_type, (named, *_) = str(raw_config.get("model_type")), raw_config.get("architectures") or [None]
    tables = (auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    names = [
        table[model_type] for table in (tables if "text_config" in raw_config else tables[::-1]) if model_type in table
    ]
    if not names:
        remote = " The code that its auto_map names is never run." if raw_config.get("auto_map") else ""
        raise InputError(
            f"model_type={model_type!r} is not a causal language model in Transformers {transformers.__version__}. "
            f"If the model is newer than that, upgrade Transformers.{remote}"
        )
    is_classifier = str(named).endswith(_CLASSIFIER)
    if named and not is_classifier and named not in names:
        raise InputError(
            f"architectures={named!r} is not supported (supported: {', '.join(map(repr, names))}, or a classifier)"
        )
    return getattr(transformers, named if named in names else names[0]), is_classifier


class _Keyed(str):
    """A config that can be a cache's key."""

    config: Any

    def __new__(cls, config: Any) -> "_Keyed":
        keyed = super().__new__(cls, config.to_json_string(use_diff=False))
        keyed.config = config
        return keyed


@lru_cache(16)
def _proved_spec(model_class: Any, config: _Keyed, is_short: bool) -> TransformersSpec:
    try:
        spec = TransformersSpec.read(model_class, config.config)
    except InputError:
        raise
    except Exception as error:  # whatever the model's own code raises
        raise InputError(f"Transformers cannot build it ({error!r:.200})") from None
    return proved(spec, is_short)


def _unused(model: Any, storage: Storage) -> Iterator[str]:
    """The files' tensors that Transformers, too, would warn of."""
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    for name in storage.stored.keys() - {x for each in storage.conversions.values() for x in each.stored_names}:
        if not (is_scalar_head(name) or name.endswith(OLD_BUFFERS) or any(re.search(x, name) for x in ignored)):
            yield name


@cache
def _warn_of_unused(label: str, name: str | None) -> None:
    if name:
        log.warning("%s holds tensors that its model does not use, such as %s; an export copies them", label, name)


def _checked(label: str, name: str, tensor: Tensor | None, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
    if tensor is None:
        raise lacks(label, name)
    if tensor.dtype.itemsize == 1 and (dtype is None or dtype.is_floating_point):
        raise InputError(f"{name} in {label} is quantised in a form that we cannot read; use the unquantised model")
    if tensor.shape != shape:
        raise misfit(label, name, tensor)
    return tensor


class TransformersFamily(Family):
    def __init__(self, spec: TransformersSpec, quantization: Mapping[str, Any] | None) -> None:
        self._spec, self._quantization, self.language_class = spec, quantization, spec.model_class.__name__
        made_up = self.language_class.partition("For")[0].removesuffix("LMHeadModel") + _CLASSIFIER
        self.classifier_class = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(spec.model_type, made_up)
        self._storage: Storage | None = None
        """Set by the first read. It keeps the files mapped, so that an export can copy the `unloaded_tensors`."""

    def stage(self, spec: TransformersSpec, mesh: Mesh, dtype: torch.dtype, lender: Stage | None = None) -> Stage:
        return TransformersStage(spec, mesh, dtype, lender)

    def locate(self, name: str) -> Stored:
        if is_scalar_head(name):
            return Stored(name)
        if name not in self._spec.places:  # a tied head
            return Stored(self._spec.places["embed.weight"].names[-1])
        place = self._spec.places[name]
        return Stored(place.names[0], place.transposed and place.expert is None, expert=place.expert)

    def parameter_of(self, projection: str) -> Stored | None:
        stored = self.locate(f"{projection}.weight")
        return None if stored.expert is None else stored

    def reader(self, spec: TransformersSpec, stored: dict[str, Tensor], label: str) -> Callable[[Part], Tensor]:
        model = Skeleton(spec.model_class, spec.config, torch.float32).model
        storage = Storage(model, dequantized(stored, self._quantization))
        self._storage = self._storage or storage
        load = storage.reader()
        tied = [name for name in spec.places["embed.weight"].names if name in storage.conversions]
        if len(tied) > 1 and not spec.scalars:
            check_tied(label, tied[-1], load(tied[-1]), load(tied[0]))
        _warn_of_unused(label, min(_unused(model, storage), default=None))

        def whole(part: Part) -> Tensor:
            if is_scalar_head(part.name):
                return _checked(label, part.name, stored.get(part.name), part.shape)
            place = spec.places[part.name]
            name = next((each for each in place.names if each in storage.conversions), place.names[0])
            if name not in storage.conversions:
                raise lacks(label, name)
            if place.expert is None:
                return in_our_form(_checked(label, name, load(name), place.shape, place.dtype), place)
            count, one_by_one = spec.stack_sizes[place.names], storage.conversions[name].stacked
            if one_by_one not in (0, count):
                raise InputError(f"{label} has {one_by_one} experts for {name}, which does not fit config.json")
            stack = _checked(label, name, load(name, place.expert), (1 if one_by_one else count, *place.shape))
            return in_our_form(stack, replace(place, expert=0) if one_by_one else place)

        return lambda part: whole(part)[part.slices]

    def in_stored_form(
        self, spec: TransformersSpec, weights: Tensors, names: Collection[str]
    ) -> Iterator[tuple[str, Tensor]]:
        storage = self._storage
        assert storage, "the weights have been read"
        heads: list[tuple[str, Tensor]] = []
        yield from storage.revert(self._loaded(spec, weights, storage, heads))
        yield from heads

    def unloaded_tensors(self, spec: TransformersSpec) -> Iterator[tuple[str, Tensor]]:
        storage = self._storage
        assert storage, "the weights have been read"
        ours = (storage.conversions.get(name) for place in spec.places.values() for name in place.names)
        replaced = {source for conversion in ours if conversion for source in conversion.stored_names}
        for name, read in storage.stored.items():
            if name not in replaced and not is_scalar_head(name) and not name.endswith(OLD_BUFFERS):
                yield name, read().clone()

    def _loaded(
        self, spec: TransformersSpec, weights: Tensors, storage: Storage, heads: list[tuple[str, Tensor]]
    ) -> Iterator[tuple[str, Tensor]]:
        """Our tensors as the loaded model holds them. A scalar head's, which that lacks, go into `heads`."""
        stacks: dict[tuple[str, ...], dict[int, Tensor]] = {}
        for name, tensor in weights:
            if is_scalar_head(name):
                heads.append((name, tensor))
                continue
            place = spec.places[name]
            tensor = in_loaded_form(tensor.cpu(), place)
            if place.expert is not None:
                stacks.setdefault(place.names, {})[place.expert] = tensor
                if len(stacks[place.names]) < spec.stack_sizes[place.names]:
                    continue
                tensor = torch.stack([each for _, each in sorted(stacks.pop(place.names).items())])
            in_files = [each for each in place.names if each in storage.conversions][: 1 if spec.scalars else None]
            yield from ((each, tensor.clone() if number else tensor) for number, each in enumerate(in_files))
