"""Megatron's transformer layer, with attention over our packed trees."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
from megatron.core.extensions.transformer_engine import TENorm
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from nemo_aligner.engine.megatron.experts import GroupedExperts
from nemo_aligner.models.decoder.forward_pass import Attend, RouterHook
from nemo_aligner.models.decoder.layers import Norm
from nemo_aligner.models.decoder.rope import Rotation
from nemo_aligner.models.decoder.weights import WeightFactory


@dataclass(kw_only=True)
class AttentionInputs(PackedSeqParams):
    """A micro-batch's attention metadata. Megatron passes it unchanged to each layer, also when recomputing one."""

    rows: int
    """The number of real rows. Any further rows are padding, so that tensor-parallel ranks get equal slices."""
    attend: Attend
    rotate: Rotation | None
    on_routing: RouterHook | None


def block_spec(
    make: WeightFactory, layers: range, transformer_engine: bool, adapter_dropout: float
) -> TransformerBlockSubmodules:
    final_norm = TENorm if transformer_engine else _local_norm(make, "norm")
    specs = [_layer_spec(make, layer, transformer_engine, adapter_dropout) for layer in layers]
    return TransformerBlockSubmodules(specs, final_norm)


def _layer_spec(make: WeightFactory, layer: int, transformer_engine: bool, adapter_dropout: float) -> ModuleSpec:
    spec = make.spec
    experts = spec.experts.count if spec.experts and spec.has_experts(layer) else None
    if transformer_engine:
        parts = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            experts, qk_layernorm=spec.qk_norm
        ).submodules
    else:
        parts = gpt_layer_specs.get_gpt_layer_local_spec(experts).submodules
        parts.input_layernorm = _local_norm(make, f"layers.{layer}.attention_norm")
        parts.pre_mlp_layernorm = _local_norm(make, f"layers.{layer}.mlp_norm")
        for name in "qk" if spec.qk_norm else ():
            norm = _local_norm(make, f"layers.{layer}.{name}_norm")
            setattr(parts.self_attention.submodules, f"{name}_layernorm", norm)
    if experts:
        grouped = ModuleSpec(GroupedExperts, params={"make": make, "layer": layer, "adapter_dropout": adapter_dropout})
        parts.mlp = ModuleSpec(MoELayer, submodules=MoESubmodules(experts=grouped))
    attention = parts.self_attention
    attention.module, attention.params["out_bias"] = _Attention, spec.out_bias
    attention.submodules.core_attention = partial(_TreeCore, layer, spec.windows.get(layer))
    return ModuleSpec(_Layer, submodules=parts)


def _local_norm(make: WeightFactory, name: str) -> ModuleSpec:
    return ModuleSpec(_LocalNorm, params={"make": make, "name": name})


class _LocalNorm(Norm):
    """Our norm, used because Megatron's local one supports neither sequence parallelism nor zero-centred gains."""

    def __init__(self, make: WeightFactory, name: str, config: TransformerConfig, **_: Any) -> None:
        super().__init__(make, name)
        for parameter in self.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel


class _Attention(SelfAttention):
    """Self-attention with its own output-bias flag. Megatron has one for attention and MLP; Transformers has two."""

    def __init__(self, config: TransformerConfig, out_bias: bool, **arguments: Any) -> None:
        config = copy.copy(config)
        config.add_bias_linear = out_bias
        super().__init__(config, **arguments)


class _TreeCore(nn.Module):
    """Core attention over a packed tree. It also applies RoPE, since Megatron's uses the row index as the position."""

    def __init__(self, layer: int, window: int | None, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self.layer, self.window, self.dropout = layer, window, config.attention_dropout

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: None, packed_seq_params: AttentionInputs, **_: Any
    ) -> Tensor:
        tree, fillers = packed_seq_params, len(q) - packed_seq_params.rows
        q, k, v = (x.squeeze(1)[: tree.rows] for x in (q, k, v))
        if tree.rotate:
            q, k = tree.rotate(q), tree.rotate(k)
        if self.training and self.dropout:
            with get_cuda_rng_tracker().fork():
                mixed = tree.attend(self.layer, q, k, v, self.dropout, self.window)
        else:
            mixed = tree.attend(self.layer, q, k, v, window=self.window)
        mixed = mixed.flatten(1)
        return (F.pad(mixed, (0, 0, 0, fillers)) if fillers else mixed)[:, None]


class _Layer(TransformerLayer):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        if self.recompute_mlp and self.config.add_bias_linear:
            # The MLP returns its bias. Clone it: returning a parameter from an activation checkpoint makes the backward
            # pass loop.
            self.mlp.register_forward_hook(lambda _, inputs, outputs: (outputs[0], outputs[1].clone()))

    def _forward_attention(
        self, *arguments: Any, packed_seq_params: AttentionInputs, **named: Any
    ) -> tuple[Tensor, Any]:
        """Run attention, then pass the router's probabilities to the load-balancing hook.

        They are computed a second time here, because Megatron's router is not told which micro-batch it is working on.
        """
        hidden, context = super()._forward_attention(*arguments, packed_seq_params=packed_seq_params, **named)
        if self.is_moe_layer and packed_seq_params.on_routing:
            probabilities = self.mlp.router.gating(self.pre_mlp_layernorm(hidden)).squeeze(1).float().softmax(1)
            packed_seq_params.on_routing(probabilities, probabilities.topk(self.config.moe_router_topk).indices)
            hidden = hidden + 0 * probabilities.sum()  # keeps them in the graph, so the backward hook fires
        return hidden, context
