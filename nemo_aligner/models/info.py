"""What the layers above `models/` and `engine/` may know about a model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from nemo_aligner.parallel.pieces import Shape

CARD_KEY = "nemo_aligner"
"""The key in a reward model's config.json that says how the model reads text and how its outputs are combined."""


@dataclass(frozen=True)
class ModelInfo:
    """A model's sizes and tensors. It says nothing of how the model computes, so it suits any implementation."""

    vocab_size: int
    max_positions: int
    long_from: int | None
    """LongRoPE: once a sequence exceeds this length, its earlier tokens get other log-probs too."""
    layers: int
    kv_heads: int
    head_dim: int
    experts: int
    """The number of experts in a mixture-of-experts layer, or 0 for a dense model."""
    scalars: int
    """The outputs of a reward or value head, or 0 for a language model."""
    scalar_bias: bool
    """Whether that head has a bias."""
    has_adapters: bool
    is_tuned: bool
    """Whether the tuned decoder runs it, which has a few more layouts than Transformers' code."""
    summary: str | None
    """How a model on Transformers' code runs, to follow its name in a message."""
    in_fp32: frozenset[str]
    """The tensors that must not be rounded to bf16, such as the bias of DeepSeek's routers."""
    shapes: Mapping[str, Shape]
    """Every whole tensor, by its name in checkpoints."""
    trained_shapes: Mapping[str, Shape]
    architecture: Mapping[str, str]
    """What two models must share for the weights of one to mean the same in the other."""

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def trained_parameters(self) -> int:
        return sum(map(math.prod, self.trained_shapes.values()))
