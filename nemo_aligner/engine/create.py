"""Choosing the engine and the precision that the settings ask for."""

from collections.abc import Iterable

import torch

from nemo_aligner.engine.base import Engine, Training
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.engine.torch_engine import TorchEngine
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.mesh import World

_ENGINES = {"torch": TorchEngine}


def create_engine(
    source: ModelSource,
    layout: LayoutSettings,
    world: World,
    dtype: torch.dtype,
    training: Training | None = None,
    peers: Iterable[Engine] = (),
) -> Engine:
    """If one of the `peers` holds the same model frozen under adapters, the new engine may share those weights."""
    return _ENGINES[layout.engine](source, layout, world, dtype, training, peers)


def compute_dtype(precision: str | None, device: torch.device) -> torch.dtype:
    if precision is None:
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float32
    return torch.bfloat16 if precision.startswith("bf16") else torch.float32
