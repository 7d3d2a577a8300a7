"""The spec of a model that runs on Transformers' code: a list of its tensors, and what the proof has found."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from nemo_aligner.batch.plan import Costs
from nemo_aligner.errors import InputError
from nemo_aligner.models.spec import NOT_ADAPTED, ModelSpec
from nemo_aligner.models.transformers.projections import parts_of
from nemo_aligner.models.transformers.skeleton import Skeleton
from nemo_aligner.parallel.pieces import Shape

Packing = Literal["tree", "packed", "separate"]
"""How a micro-batch runs: as a prefix tree, as sequences side by side, or as one sequence after another."""

OUR_ATTENTION = "nemo_aligner"
_PACKINGS = {
    "tree": "packed with shared prefixes",
    "packed": "packed without sharing",
    "separate": "one sequence at a time",
}
_NO_LIMIT = 1 << 20
# Keys of config.json that say nothing about what the weights mean.
_INCIDENTAL = re.compile(
    r"_.*|architectures|auto_map|dtype|transformers_version|use_cache|id2label|label2id|.*_token_id|quantization_config|problem_type|nemo_aligner"
)


@dataclass(frozen=True)
class TensorPlace:
    """Where a loaded Transformers model holds one of our tensors."""

    names: tuple[str, ...]
    """Its names in the model's state dict. A tied tensor has several."""
    shape: Shape
    """The shape there. Ours has all dimensions but the last flattened into one."""
    expert: int | None = None
    """Its index in a stack of experts. Then `shape` is that of one expert."""
    transposed: bool = False
    dtype: torch.dtype | None = None
    """Set if it keeps this dtype whatever the model's precision."""
    constant: bool = False
    """True for a buffer, or a parameter that the model freezes."""
    role: Literal["input", "layer", "output", "language head"] = "layer"
    """`input` is declared before the layers, and `output` after them. A reward model drops the `language head`."""

    @property
    def our_shape(self) -> Shape:
        shape = self.shape[::-1] if self.transposed else self.shape
        return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape),)


@dataclass(frozen=True, kw_only=True)
class TransformersSpec(ModelSpec):
    model_class: Any
    config: Any
    places: Mapping[str, TensorPlace]
    linear_maps: Mapping[str, frozenset[str]]
    """The projections, which run on our linear layer."""
    packing: Packing = "tree"
    attention: str = OUR_ATTENTION
    """The attention implementation. It is one of Transformers' own if `packing` is `separate`."""
    why_no_tree: str | None = None
    is_recurrent: bool = False
    """Whether its tokens also meet in convolutions or recurrent scans."""
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    cuts: tuple[range, ...] = ()
    """Each pipeline stage's layers, if they are not to follow from the costs."""
    twin: "TransformersSpec | None" = field(default=None, compare=False)
    """The shrunken model on which this one was proved."""
    findings: dict[object, str | None] = field(default_factory=dict, compare=False)
    """The results of later proofs on the twin, of layouts and of decoding, so that each runs once."""

    @classmethod
    def read(cls, model_class: Any, config: Any) -> Self:
        """The spec before any proof, with every linear layer as a projection."""
        skeleton = Skeleton(model_class, config, torch.bfloat16)
        text, places = skeleton.config, dict(_places(skeleton))
        if "embed.weight" not in places or skeleton.head.out_features != skeleton.embedding.num_embeddings:
            raise InputError("its language head does not have a row for each token of its embedding")
        heads = getattr(text, "num_attention_heads", None)
        heads = heads if isinstance(heads, int) and heads else 1
        kv_heads, head_dim = (vars(text).get(key) for key in ("num_key_value_heads", "head_dim"))
        return cls(
            model_class=model_class,
            config=config,
            places=places,
            linear_maps=dict(_linear_maps(skeleton, places)),
            vocab_size=skeleton.embedding.num_embeddings,
            hidden_size=skeleton.head.in_features,
            layers=len(skeleton.layers),
            kv_heads=kv_heads if isinstance(kv_heads, int) and kv_heads else heads,
            head_dim=max(head_dim, getattr(text, "qk_head_dim", 0))
            if isinstance(head_dim, int) and head_dim
            else skeleton.head.in_features // heads,
            max_positions=max(getattr(text, "max_position_embeddings", None) or 0, 0) or _NO_LIMIT,
            tied="head.weight" not in places,
        )

    @property
    def model_type(self) -> str:
        return self.config.model_type

    @property
    def summary(self) -> str:
        because = f", since in a prefix tree {self.why_no_tree}" if self.why_no_tree else ""
        return f"runs on Transformers' code, {_PACKINGS[self.packing]}{because}"

    @property
    def shares_prefixes(self) -> bool:
        return self.packing == "tree"

    @property
    def why_rows_stay_together(self) -> str | None:
        if not self.shares_prefixes:
            return f"it cannot share prefixes, which that needs (with shared prefixes, {self.why_no_tree})"
        return "it is a hybrid, whose convolutions or recurrent layers need every token" if self.is_recurrent else None

    @property
    def runs_one_sequence_at_a_time(self) -> bool:
        return self.packing == "separate"

    @property
    def uses_our_attention(self) -> bool:
        return self.attention == OUR_ATTENTION

    @cached_property
    def stack_sizes(self) -> dict[tuple[str, ...], int]:
        """The number of experts in each stack, by the stack's names in the loaded model."""
        return {place.names: place.expert + 1 for place in self.places.values() if place.expert is not None}

    @cached_property
    def expert_count(self) -> int:
        return max(self.stack_sizes.values(), default=0)

    def base_shapes(self) -> dict[str, Shape]:
        kept = ((name, x) for name, x in self.places.items() if not (self.scalars and x.role == "language head"))
        shapes = {name: place.our_shape for name, place in kept}
        return shapes | {f"{table}.weight": (self.vocab_size, shapes[f"{table}.weight"][1]) for table in self.tables()}

    def projections(self) -> Mapping[str, frozenset[str]]:
        return self.linear_maps

    def dtype_of(self, name: str, usual: torch.dtype) -> torch.dtype:
        place = self.places.get(name)
        return (place and place.dtype) or super().dtype_of(name, usual)

    def describe(self) -> dict[str, str]:
        config = json.loads(self.config.get_text_config().to_json_string(use_diff=False))
        described = {key: repr(value) for key, value in config.items() if not _INCIDENTAL.fullmatch(key)}
        own = {"implementation": "transformers", "vocab_size": self.vocab_size, "scalars": self.scalars}
        return described | {key: repr(value) for key, value in own.items()}

    def active_share(self, name: str) -> float:
        """The fraction of tokens that pass through a tensor: 1, except for an expert's."""
        return 1.0 if self.places[name].expert is None else self._experts_per_token / self.expert_count

    @cached_property
    def _experts_per_token(self) -> int:
        counts = (getattr(self.config.get_text_config(), key, None) for key in ("num_experts_per_tok", "top_k_experts"))
        return next((count for count in counts if isinstance(count, int)), 2)

    @cached_property
    def _weights_per_token(self) -> float:
        return sum(math.prod(x.shape) * self.active_share(name) for name, x in self.places.items() if x.role == "layer")

    @cached_property
    def output_widths(self) -> list[Counter[frozenset[str]]]:
        """For each layer and kind of projection, the output features that one token gets."""
        widths = [Counter[frozenset[str]]() for _ in range(self.layers)]
        for name, kinds in self.linear_maps.items():
            rows = self.places[f"{name}.weight"].our_shape[0]
            widths[int(name.split(".")[1])][kinds] += round(rows * self.active_share(f"{name}.weight"))
        return widths

    @cached_property
    def scanning_layers(self) -> set[int]:
        """The layers with a DeltaNet or Mamba recurrence."""
        return {int(name.split(".")[1]) for name in self.places if name.endswith(".A_log")}

    def decoding_state(self, layer: int) -> tuple[bool, int]:
        kinds, text = set().union(*self.output_widths[layer]), self.config.get_text_config()
        own = {name: place for name, place in self.places.items() if name.startswith(f"layers.{layer}.")}
        has_queries = any(each == {"q"} for each in self.output_widths[layer])
        attends = has_queries or ("q" in kinds and not any(".conv" in name for name in own))
        if layer not in self.scanning_layers:
            return attends, 0
        keys = ("linear_key_head_dim", "ssm_state_size", "mamba_d_state", "state_size")
        size = next((size for key in keys if (size := getattr(text, key, None))), self.head_dim)
        outputs = (x.our_shape[1] for name, x in own.items() if name.endswith(("out_proj.weight", "o_proj.weight")))
        return attends, size * max(outputs, default=0)

    def costs(self) -> Costs:
        head, key = (self.scalars or self.vocab_size) * self.hidden_size, 2 * self.hidden_size * self.layers
        return Costs(head / self._weights_per_token, key / self._weights_per_token)

    def stage_layers(self, stages: int, stage: int) -> range:
        return self.cuts[stage] if self.cuts else super().stage_layers(stages, stage)

    def with_vocabulary(self, size: int) -> Self:
        others = (name for name in self.base_shapes() if name.removesuffix(".weight") not in self.tables())
        by_token = [name for name in others if self.places[name].shape[:1] == (self.vocab_size,)]
        if size != self.vocab_size and by_token:
            raise InputError(
                f"the vocabulary of a {self.model_type} model cannot grow, since {self.places[by_token[0]].names[0]} "
                "also has an entry for each token. Use tokens that the tokenizer has, such as its unused ones"
            )
        return replace(self, vocab_size=size)


def our_name(skeleton: Skeleton, module: nn.Module) -> str:
    """A module's name in a spec: `embed`, `head`, `layers.N...`, or else its path in the model after `rest.`."""
    path, layers = skeleton.paths[module], f"{skeleton.paths[skeleton.layers]}."
    if module is skeleton.embedding or module is skeleton.head:
        return "embed" if module is skeleton.embedding else "head"
    return f"layers.{path.removeprefix(layers)}" if path.startswith(layers) else f"rest.{path}"


def expert_stacks(module: nn.Module) -> tuple[str, ...]:
    """The names of a module's two stacks of matrices, if it holds a layer's experts in a way that we know."""
    if is_llama4_experts(module):
        return "gate_up_proj", "down_proj"
    if not hasattr(module, "_apply_gate") or getattr(module, "has_post_expert_norm", True):
        return ()
    stacks = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return stacks if all(module._parameters.get(name) is not None for name in stacks) else ()


def is_llama4_experts(module: nn.Module) -> bool:
    """Llama 4's experts predate Transformers' interface for them."""
    return type(module).__name__ == "Llama4TextExperts"


def _places(skeleton: Skeleton) -> Iterator[tuple[str, TensorPlace]]:
    model, names = skeleton.model, dict[int, list[str]]()
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), []).append(name)
    in_fp32 = [re.compile(glob.replace("*", ".*")) for glob in model._get_dtype_plan(torch.bfloat16)]
    backbone, order = set(model.base_model.modules()), {x: number for number, x in enumerate(skeleton.paths)}
    embedding_first = sorted(
        skeleton.tensors(), key=lambda each: (each[0] is not skeleton.embedding, each[0] is not skeleton.head)
    )
    for module, leaf, tensor in embedding_first:
        if not (own := tuple(names.pop(id(tensor), ()))):
            continue  # tied to an earlier tensor
        name, stacks = our_name(skeleton, module), expert_stacks(module)
        dtype = torch.float32 if any(x.search(own[0]) for x in in_fp32) else tensor.dtype
        place = TensorPlace(
            own,
            tuple(tensor.shape),
            transposed=isinstance(module, Conv1D) and leaf == "weight",
            dtype=None if dtype == torch.bfloat16 else dtype,
            constant=not tensor.requires_grad,
        )
        if module is skeleton.head or module not in backbone:
            place = replace(place, role="language head")
        elif not name.startswith("layers."):
            is_input = module is skeleton.embedding or order[module] < order[skeleton.layers]
            place = replace(place, role="input" if is_input else "output")
        if (stack := leaf.removesuffix("_bias")) not in stacks:
            yield f"{name}.{leaf}", place
            continue
        kind, transposed = (
            ("weight", bool(getattr(module, "is_transposed", True))) if leaf == stack else ("bias", False)
        )
        for expert in range(len(tensor)):
            yield (
                f"{name}.{expert}.{stack}.{kind}",
                replace(place, shape=place.shape[1:], expert=expert, transposed=transposed),
            )


def _linear_maps(skeleton: Skeleton, places: Mapping[str, TensorPlace]) -> Iterator[tuple[str, frozenset[str]]]:
    plain = (x for x in skeleton.layers.modules() if type(x).forward in (nn.Linear.forward, Conv1D.forward))
    llama4 = {path for module, path in skeleton.paths.items() if is_llama4_experts(module)}
    weights = {f"{our_name(skeleton, module)}.weight" for module in plain}
    for name, place in places.items():
        is_linear = name in weights and len(place.names) == 1 and not (place.dtype or place.constant)
        if is_linear or (place.expert is not None and name.endswith(".weight")):
            module = name.removesuffix(".weight")
            # PEFT refuses an adapter on the output projection of Mamba, whose mixers have a skip weight named D.
            # It reads Llama 4's stacks the wrong way round.
            is_barred = module.endswith(".out_proj") and f"{module.rpartition('.')[0]}.D" in places
            kinds = parts_of(module)
            yield module, kinds | {NOT_ADAPTED} if is_barred or place.names[0].rpartition(".")[0] in llama4 else kinds
