"""Reads and writes adapters in the PEFT library's format.

PEFT adapts the matrices of a loaded Transformers model. These match the stored tensors, except that a layer's experts
are stacked into `gate_up_proj` and `down_proj`, and so are their adapters.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_aligner.console import log
from nemo_aligner.errors import InputError
from nemo_aligner.models.export.hugging_face import save_tensors
from nemo_aligner.models.families.base import Family, require
from nemo_aligner.models.files import open_weights
from nemo_aligner.models.fingerprint import fingerprint, has_fingerprint
from nemo_aligner.models.hub import HubFolder, split_revision
from nemo_aligner.models.peft_tokens import stored_rows, take_rows
from nemo_aligner.models.source import ModelSource
from nemo_aligner.models.spec import Adapter, is_scalar_head
from nemo_aligner.parallel.pieces import Shape

_PREFIX = "base_model.model."
BASE_FILE = "base_model.json"
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "alora_invocation_tokens"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)

Factors = tuple[Tensor, Tensor]


class SavedAdapter(NamedTuple):
    adapters: dict[str, Adapter]
    tensors: dict[str, Tensor]
    """The adapters' tensors under our names, and the reward head if there is one."""
    deltas: dict[str, dict[int, Tensor]]
    """The offsets that the adapter adds to token rows, by table and token id."""


class _Found(NamedTuple):
    """One projection's adapter in a PEFT file."""

    module: str
    target: str
    """What PEFT's patterns are matched against."""
    owner: str
    """The projection whose name the A matrix takes. Fused projections share one A."""
    a: Tensor
    b: Tensor


def by_matrix(family: Family, projections: Iterable[str]) -> list[list[str]]:
    """The projections, grouped by the matrix that a loaded Transformers model holds them in."""
    groups: dict[tuple[str, int | None], list[str]] = {}
    for projection in projections:
        stored = family.parameter_of(projection) or family.locate(f"{projection}.weight")
        matrix = stored.name, stored.expert
        groups.setdefault(matrix, []).append(projection)
    return list(groups.values())


def _module_of(family: Family, projection: str) -> str:
    return family.locate(f"{projection}.weight").name.removesuffix(".weight")


def _wrapper_of(parameter: str, with_down: bool) -> str:
    """The module name of a parameter's adapter. PEFT nests a wrapper per adapted parameter, the last outermost."""
    module, _, name = parameter.rpartition(".")
    return f"{module}.base_layer" if name.endswith("up_proj") and with_down else module


def adapter_config(folder: HubFolder) -> dict[str, Any]:
    """An adapter's config. Raises if it is of a kind that cannot be run here."""
    name, config = folder.name, folder.read_json("adapter_config.json")
    if not config:
        hint = f". Did you mean {folder.folder / 'adapter'}?" if (folder.folder / "adapter").is_dir() else ""
        raise InputError(f"{name} has no adapter_config.json, so it is not a PEFT adapter{hint}")
    try:
        require("peft_type", config.get("peft_type"), ["LORA"])
        require("bias", config.get("bias", "none"), ["none"])
        # Other initialisations, such as PiSSA, also change the base model's weights.
        require(
            "init_lora_weights", config.get("init_lora_weights", True), [True, False, "gaussian", "eva", "orthogonal"]
        )
        for option in _VARIANTS:
            require(option, config.get(option) or None, [None])
    except InputError as error:
        raise InputError(f"the adapter {name}: {error}") from None
    return config


def adapter_tensors(folder: HubFolder) -> dict[str, Tensor]:
    files = folder.weight_files(("adapter_model.safetensors", "adapter_model.bin"))
    return {key.removeprefix(_PREFIX): value for path in files for key, value in open_weights(path).items()}


def read_adapter(name: str, source: ModelSource, allow_other_base: bool) -> SavedAdapter:
    folder = HubFolder(name, "adapter")
    config, stored = adapter_config(folder), {key: value.float() for key, value in adapter_tensors(folder).items()}
    tensors: dict[str, Tensor] = {}
    shapes, adapters, used = source.spec.shapes(), {}, set()
    for projection in source.spec.projections():
        if not (found := _find(stored, source, projection, shapes[f"{projection}.weight"])):
            continue
        module, target, owner, a, b = found
        used |= {f"{module}.lora_A.weight", f"{module}.lora_B.weight"}
        if (len(b), a.shape[1]) != shapes[f"{projection}.weight"] or len(a) != b.shape[1]:
            raise InputError(
                f"{module} in the adapter {name} does not fit {source.files.name}; give its base as --model"
            )
        patterns = (config.get("alpha_pattern") or {}).items()
        alpha = next((v for k, v in patterns if re.fullmatch(rf"(.*\.)?({k})", target)), config.get("lora_alpha", 8))
        scale = alpha / (math.sqrt(len(a)) if config.get("use_rslora") else len(a))
        adapters[projection] = Adapter(f"{owner}.lora_a", len(a), scale)
        tensors |= {f"{owner}.lora_a": a, f"{projection}.lora_b": b}
    for head in filter(is_scalar_head, shapes):
        if head in stored and tuple(stored[head].shape) == shapes[head]:
            tensors[head] = stored.pop(head)
    deltas = take_rows(name, config, stored, source)
    if unused := sorted(stored.keys() - used):
        raise InputError(
            f"the adapter {name} holds {unused[0]}, which has no place in {source.files.name} as it is used here. "
            "Give its base as --model, or merge it with PEFT first"
        )
    if not adapters:
        raise InputError(f"the adapter {name} holds no LoRA weights")
    if (own_base := folder.read_json(BASE_FILE).get("fingerprint")) and not has_fingerprint(source, own_base):
        trained_on = config.get("base_model_name_or_path")
        problem = f"the adapter {name} was trained on {trained_on}, and {source.files.name} has other weights"
        if not allow_other_base:
            raise InputError(
                f"{problem}. Give that base as --model or, if the adapter is already merged into this model, leave "
                "out model.peft.restore_from_path. To put it on this model anyway, set model.peft.allow_other_base=true"
            )
        log.warning("%s", problem)
    return SavedAdapter(adapters, tensors, deltas)


def _find(stored: Mapping[str, Tensor], source: ModelSource, projection: str, shape: Shape) -> _Found | None:
    def factors(module: str) -> Factors | None:
        a, b = (stored.get(f"{module}.lora_{factor}.weight") for factor in "AB")
        return None if a is None or b is None else (a, b)

    family, layer = source.family, projection.rpartition(".")[0]
    module, place = _module_of(family, projection), family.locate(f"{projection}.weight")
    if pair := factors(module):
        owner = f"{layer}.q" if place.slot else projection
        return _Found(module, module, owner, pair[0], pair[1].chunk(place.slots)[place.slot])
    if not (stack := family.parameter_of(projection)):
        return None
    module = _wrapper_of(stack.name, with_down=factors(_wrapper_of(stack.name, True)) is not None)
    if not (pair := factors(module)):
        return None
    if stack.expert is None:
        return _Found(module, stack.name, projection, *pair)
    count = source.spec.expert_count
    a, b = pair[0].chunk(count)[stack.expert], pair[1][:, stack.expert :: count]
    if (len(b), a.shape[1]) != (shape[0] * stack.slots, shape[1]):
        return None  # only the other expert stack is adapted
    owner = f"{layer}.gate" if stack.slots > 1 else projection
    return _Found(module, stack.name, owner, a, b.chunk(stack.slots)[stack.slot])


def write_adapter(
    folder: Path, source: ModelSource, trained: Mapping[str, Tensor], dropout: float, more: Mapping[str, Any] = {}
) -> None:
    """Write a PEFT adapter. `trained` holds the adapters, any reward head, and trained token rows as `<table>.rows`.

    `more` is recorded beside the base's fingerprint.
    """
    family, adapters = source.family, source.spec.adapters
    targets: dict[str, list[Factors]] = {}
    scales, parameters = {}, set()
    for names in by_matrix(family, adapters):
        stack = family.parameter_of(names[0])
        target = stack.name if stack else _module_of(family, names[0])
        a_names, bs = dict.fromkeys(adapters[name].a for name in names), [trained[f"{name}.lora_b"] for name in names]
        b = torch.cat(bs) if len(a_names) == 1 else torch.block_diag(*bs)
        targets.setdefault(target, []).append((torch.cat([trained[name] for name in a_names]), b))
        scales[target] = adapters[names[0]].scale
        parameters |= {stack.name} if stack else set()

    token_indices, tensors = stored_rows(source, trained)
    tensors |= {name: tensor for name, tensor in trained.items() if is_scalar_head(name)}
    for target, stacked in targets.items():
        with_down = f"{target.rpartition('.')[0]}.down_proj" in targets
        module = _wrapper_of(target, with_down) if target in parameters else target
        tensors[f"{module}.lora_A.weight"] = torch.cat([a for a, _ in stacked])
        tensors[f"{module}.lora_B.weight"] = torch.stack([b for _, b in stacked], dim=2).flatten(1)
    save_tensors({_PREFIX + key: value for key, value in tensors.items()}, folder / "adapter_model.safetensors")

    sizes = {target: (len(each[0][0]), scales[target] * len(each[0][0])) for target, each in targets.items()}
    (rank, alpha), _ = Counter(sizes.values()).most_common(1)[0]
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if source.spec.scalars else "CAUSAL_LM",
        **dict(zip(("base_model_name_or_path", "revision"), split_revision(source.files.location), strict=True)),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {re.escape(target): size for target, (size, _) in sizes.items() if size != rank},
        "alpha_pattern": {re.escape(target): size for target, (_, size) in sizes.items() if size != alpha},
        "lora_dropout": 0.0 if parameters else dropout,  # PEFT has no dropout for raw parameters
        "target_modules": sorted(targets.keys() - parameters),
        "target_parameters": sorted(parameters) or None,
        "modules_to_save": ["score"] if source.spec.scalars else None,
        **token_indices,
        "fan_in_fan_out": family.locate(f"{next(iter(adapters))}.weight").transposed,
        "bias": "none",
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    (folder / BASE_FILE).write_text(json.dumps({"fingerprint": fingerprint(source.files), **more}) + "\n")
