"""What loading, LoRA, checkpoints and exports need to know about a model, whichever implementation runs it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

import torch

from nemo_aligner.batch.plan import Costs
from nemo_aligner.models.info import ModelInfo
from nemo_aligner.parallel.group import Group
from nemo_aligner.parallel.pieces import Shape

BIAS_KEY = "score_bias"
"""The config.json key that is true if a reward model's weights include `score.bias`."""

NOT_ADAPTED = "not adapted"
"""Marks a projection that gets no adapter, because PEFT could not load one."""

Implementation = Literal["auto", "native", "transformers"]

# The fraction of tokens that are targets is unknown when layers are assigned. It is about 1/3 in DPO and 1 in GRPO.
_TARGETS_PER_ROW = 0.5


@dataclass(frozen=True)
class Adapter:
    """LoRA on one projection, which becomes W + scale x B A. B is the tensor `<projection>.lora_b`."""

    a: str
    """The name of A. Projections that Transformers holds as one matrix share it."""
    rank: int
    scale: float


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ABC):
    """A model's tensors and sizes, independent of file format and parallel layout.

    Every tensor is 1-D or 2-D, and a projection's matrix is `[out, in]`. In every model, the embedding is named
    `embed`, the language head `head`, a reward or value head `score`, and a layer's tensors begin with `layers.N.`.
    """

    is_tuned: ClassVar[bool] = False

    vocab_size: int
    hidden_size: int
    layers: int
    kv_heads: int
    head_dim: int
    max_positions: int
    tied: bool
    long_from: int | None = None
    """LongRoPE: the sequence length beyond which other frequencies apply, if the run may exceed it."""
    scalars: int = 0
    """The number of outputs of a reward or value head. 0 means that the model has a language head."""
    scalar_bias: bool = False
    """Whether the scalar head has a bias. NeMo's do, and Transformers' do not."""
    adapters: Mapping[str, Adapter] = field(default_factory=dict)
    """The LoRA adapter of each adapted projection. If there are any, the pretrained weights are frozen."""
    trained_tokens: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Table -> the ascending token ids whose rows are trained with LoRA, by adding `<table>.deltas` to them."""
    quantization: Literal["nf4"] | None = None
    """The 4-bit format in which the frozen projections are held, if any."""

    @abstractmethod
    def base_shapes(self) -> dict[str, Shape]:
        """The name and full shape of each tensor, without LoRA's and the scalar head's."""

    @abstractmethod
    def projections(self) -> Mapping[str, frozenset[str]]:
        """The layers' linear maps, each with what it computes, such as `q` or `down`, and possibly `NOT_ADAPTED`."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """What must match for two models' weights to be interchangeable, as strings."""

    @abstractmethod
    def costs(self) -> Costs: ...

    @property
    @abstractmethod
    def expert_count(self) -> int:
        """The number of experts in a mixture-of-experts layer, or 0 for a dense model."""

    @property
    def summary(self) -> str | None:
        """How the model runs, to follow its name in a message. None for the tuned decoder."""
        return None

    @property
    def shares_prefixes(self) -> bool:
        """Whether the model gives the right result on a prefix tree."""
        return True

    @property
    def why_rows_stay_together(self) -> str | None:
        """Why one pass must compute all of a prefix tree's rows. None if tokens only meet in our attention."""
        return None

    @property
    def runs_one_sequence_at_a_time(self) -> bool:
        return False

    @property
    def uses_our_attention(self) -> bool:
        return True

    def decoding_state(self, layer: int) -> tuple[bool, int]:
        """Whether a layer caches keys and values, and the size of its recurrent state for one sequence."""
        return True, 0

    def dtype_of(self, name: str, usual: torch.dtype) -> torch.dtype:
        """The dtype of a tensor in a model that is otherwise in `usual`."""
        return torch.float32 if is_scalar_head(name) else usual

    def shapes(self) -> dict[str, Shape]:
        """The name and full shape of every tensor. Checkpoints use the same names."""
        shapes: dict[str, Shape] = {}
        for name, shape in self.base_shapes().items():
            shapes[name], module = shape, name.removesuffix(".weight")
            if adapter := self.adapters.get(module):
                shapes[adapter.a], shapes[f"{module}.lora_b"] = (adapter.rank, shape[1]), (shape[0], adapter.rank)
            if ids := self.trained_tokens.get(module):
                shapes[f"{module}.deltas"] = (len(ids), shape[1])
        if self.scalars:
            shapes["score.weight"] = (self.scalars, self.hidden_size)
            shapes |= {"score.bias": (self.scalars,)} if self.scalar_bias else {}
        return shapes

    def info(self) -> ModelInfo:
        shapes = self.shapes()
        return ModelInfo(
            vocab_size=self.vocab_size,
            max_positions=self.max_positions,
            long_from=self.long_from,
            layers=self.layers,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            experts=self.expert_count,
            scalars=self.scalars,
            scalar_bias=self.scalar_bias,
            has_adapters=bool(self.adapters),
            is_tuned=self.is_tuned,
            summary=self.summary,
            in_fp32=frozenset(x for x in shapes if self.dtype_of(x, torch.bfloat16) != torch.bfloat16),
            shapes=shapes,
            trained_shapes=self.trained_shapes(),
            architecture=self.describe(),
        )

    def with_vocabulary(self, size: int) -> Self:
        return replace(self, vocab_size=size)

    def without_lora(self) -> Self:
        return replace(self, adapters={}, trained_tokens={})

    def tables(self) -> tuple[str, ...]:
        """The matrices that have a row for each token."""
        return ("embed",) if self.tied or self.scalars else ("embed", "head")

    def is_trained(self, name: str) -> bool:
        return not self.adapters or is_adapter(name) or is_scalar_head(name)

    def trained_shapes(self) -> dict[str, Shape]:
        return {name: shape for name, shape in self.shapes().items() if self.is_trained(name)}

    def quantized(self) -> set[str]:
        """The tensors that are held in 4 bits: the projections' matrices, except the routers'."""
        projections = self.projections() if self.quantization else {}
        return {f"{name}.weight" for name, parts in projections.items() if "router" not in parts}

    def sharded(self) -> set[str]:
        """The tensors that `shard_weights` applies to: the large matrices that are held in the usual precision."""
        matrices = {f"{name}.weight" for name in (*self.projections(), *self.tables())} - self.quantized()
        return {name for name in matrices if self.dtype_of(name, torch.bfloat16) == torch.bfloat16}

    def stage_layers(self, stages: int, stage: int) -> range:
        """The layers of a pipeline stage. The last stage also runs the head, so it gets fewer."""
        head = _TARGETS_PER_ROW * self.costs().target * self.layers
        earlier = self.layers - max(min(round((self.layers + head) / stages - head), self.layers - stages + 1), 1)
        if stage == stages - 1:
            return range(earlier, self.layers)
        return Group(tuple(range(stages - 1))).share(earlier, stage)


def is_scalar_head(name: str) -> bool:
    return name.startswith("score.")


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b", ".deltas"))
