"""Finds the fastest way of running a model that the proof accepts, and checks parallel layouts in the same way."""

import re
from dataclasses import replace
from typing import Any

import torch

from nemo_aligner.errors import InputError
from nemo_aligner.models.spec import ModelSpec
from nemo_aligner.models.transformers.modules import COLUMN_STYLES, ROW_STYLES, tensor_styles
from nemo_aligner.models.transformers.proof import Reference, failure, is_recurrent
from nemo_aligner.models.transformers.skeleton import Skeleton
from nemo_aligner.models.transformers.spec import OUR_ATTENTION, Packing, TransformersSpec, our_name
from nemo_aligner.models.transformers.twin import TWIN, Scale, twins

_RUNGS: tuple[tuple[Packing, str], ...] = (
    ("tree", OUR_ATTENTION),
    ("packed", OUR_ATTENTION),
    ("separate", "sdpa"),
    ("separate", "eager"),
)
_LONG_ROPE_KEY, _TWIN_LONG_FROM = "original_max_position_embeddings", 12


def stays_short(config: Any, longest: int | None) -> bool:
    """Whether the model has LongRoPE, but sequences of at most `longest` tokens never switch to its long factors."""
    return longest is not None and longest <= _long_rope(config).get(_LONG_ROPE_KEY, 0)


def proved(spec: TransformersSpec, is_short: bool) -> TransformersSpec:
    """`spec` with the proof's findings. `is_short` is what `stays_short` says."""
    if limit := _long_rope(spec.config).get(_LONG_ROPE_KEY):
        spec = replace(spec, max_positions=limit) if is_short else replace(spec, long_from=limit)
    reference = reference_for(spec)
    if not reference.is_causal():
        raise InputError("it is not a causal language model: a token's output depends on the tokens after it")
    scale, softcap = adjustment = reference.logit_adjustment()
    if adjustment != (1, None) and reference_for(spec, Scale(width=32)).logit_adjustment() != adjustment:
        raise InputError("it scales its logits by a factor that depends on its size")
    called = set(map(_pattern, reference.called))

    def with_findings(each: TransformersSpec, **more: Any) -> TransformersSpec:
        maps = each.linear_maps.items()
        used = {x: parts for x, parts in maps if _pattern(x) in called or each.places[f"{x}.weight"].expert is not None}
        return replace(each, linear_maps=used, logit_scale=scale, logit_softcap=softcap, **more)

    reasons: list[str] = []
    for packing, attention in _RUNGS:
        long_from = spec.long_from and _TWIN_LONG_FROM
        twin = with_findings(reference.spec, packing=packing, attention=attention, long_from=long_from)
        if not (reason := failure(reference, twin)):
            how = {"why_no_tree": reasons[0]} if reasons else {"is_recurrent": is_recurrent(reference, twin)}
            return with_findings(spec, packing=packing, attention=attention, twin=twin, **how)
        reasons.append(reason)
    raise InputError(f"even one sequence at a time, we do not get Transformers' results: {reasons[-1]}")


def reference_for(spec: TransformersSpec, scale: Scale = TWIN) -> Reference:
    errors = []
    for config in twins(spec.config, scale):
        if spec.long_from:
            for keys in (_long_rope(config), vars(config.get_text_config())):  # Phi-3's config has it in both places
                keys[_LONG_ROPE_KEY] = _TWIN_LONG_FROM
        try:
            return Reference(spec.model_class, config)
        except Exception as error:  # whatever the model's own code raises
            errors.append(error)
    raise InputError(f"we cannot check it against Transformers, because no small copy of it runs ({errors[0]!r:.200})")


def layout_failure(spec: ModelSpec, tp: int, pp: int) -> str | None:
    """Why the model is not right on this layout, or None. In the proof, two tensor-parallel ranks stand for any."""
    if tp == pp == 1:
        return None
    assert isinstance(spec, TransformersSpec) and spec.twin
    if (tp, pp) not in spec.findings:
        # The twin's head costs less, so its own stages would begin at other layers.
        twin = replace(spec.twin, cuts=tuple(spec.stage_layers(pp, stage) for stage in range(pp)))
        reason = _uneven_split(spec, tp)
        if not reason and (found := failure(Reference(twin.model_class, twin.config), twin, min(tp, 2), pp)):
            reason = f"on a small copy of the model, {found}"
        spec.findings[tp, pp] = reason
    return spec.findings[tp, pp]


def _uneven_split(spec: TransformersSpec, tp: int) -> str | None:
    """Transformers' plans split each matrix into equal parts, and attention by whole heads."""
    skeleton = Skeleton(spec.model_class, spec.config, torch.float32)
    counts = {"key-value heads": spec.kv_heads}
    for module, style in tensor_styles(skeleton).items():
        if (name := our_name(skeleton, module)) in spec.linear_maps and style in (*COLUMN_STYLES, *ROW_STYLES):
            path, features = skeleton.paths[module], spec.places[f"{name}.weight"].our_shape[style in ROW_STYLES]
            size = getattr(skeleton.model.get_submodule(path.rpartition(".")[0]), "head_dim", None)
            by_head = style == "colwise" and size and features % size == 0
            counts |= {f"heads in {path}": features // size} if size and by_head else {f"features in {path}": features}
    return next((f"that does not divide its {count} {what}" for what, count in counts.items() if count % tp), None)


def _long_rope(config: Any) -> dict[str, Any]:
    """LongRoPE's parameters, if the model has them. It turns all of a sequence differently once that is long."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [rope, *(each for each in rope.values() if isinstance(each, dict))]
    return next((each for each in kinds if each.get("rope_type") == "longrope"), {})


def _pattern(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)
