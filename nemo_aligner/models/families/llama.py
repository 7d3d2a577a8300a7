"""Llama 2 and 3, and models that use their architecture, such as SmolLM2."""

from typing import Any

from nemo_aligner.models.families.base import Family, require
from nemo_aligner.models.layers import ACTIVATIONS
from nemo_aligner.models.rope import ROPE_TYPES
from nemo_aligner.models.spec import ModelSpec


def read_config(config: Any) -> ModelSpec:
    rope = dict(config.rope_parameters)
    require("hidden_act", config.hidden_act, ACTIVATIONS)
    require("rope_type", rope["rope_type"], ROPE_TYPES)
    require("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), [1.0])
    require("rope_interleaved", getattr(config, "rope_interleaved", False), [False])
    require("sliding_window", getattr(config, "sliding_window", None), [None])
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        ffn_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        max_positions=config.max_position_embeddings,
        norm="rms",
        norm_eps=config.rms_norm_eps,
        activation=config.hidden_act,
        gated=True,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied=config.tie_word_embeddings,
        rope=rope,
    )


LLAMA = Family(
    language_class="LlamaForCausalLM",
    classifier_class="LlamaForSequenceClassification",
    prefix="model.",
    read_config=read_config,
    modules={
        "embed": "embed_tokens",
        "layers.{}.attention_norm": "layers.{}.input_layernorm",
        "layers.{}.q": "layers.{}.self_attn.q_proj",
        "layers.{}.k": "layers.{}.self_attn.k_proj",
        "layers.{}.v": "layers.{}.self_attn.v_proj",
        "layers.{}.out": "layers.{}.self_attn.o_proj",
        "layers.{}.mlp_norm": "layers.{}.post_attention_layernorm",
        "layers.{}.gate": "layers.{}.mlp.gate_proj",
        "layers.{}.up": "layers.{}.mlp.up_proj",
        "layers.{}.down": "layers.{}.mlp.down_proj",
        "norm": "norm",
    },
)
