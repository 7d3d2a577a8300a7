"""A run's result: `model/`, and `adapter/` after LoRA."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from nemo_aligner.console import log
from nemo_aligner.models.export import write_config, write_weights
from nemo_aligner.models.lora import merged
from nemo_aligner.models.peft import write_adapter
from nemo_aligner.training.algorithm import Algorithm
from nemo_aligner.training.folder import writing


def export(algorithm: Algorithm[Any, Any], folder: Path) -> Path:
    """Collective. Returns the model's folder."""
    engine, settings, encoder = algorithm.engines["model"], algorithm.settings, algorithm.encoder
    source, target = engine.source, folder / "model"
    weights: Iterable[tuple[str, torch.Tensor]] = engine.export_weights(master=True)
    if not algorithm.world.group.is_first:
        for _ in weights:  # each tensor takes every rank
            pass
        return target
    additions = algorithm.prepare_export()
    if source.spec.adapters:
        trained = {name: tensor.cpu() for name, tensor in weights}
        with writing(folder / "adapter") as staging:
            write_adapter(staging, source, trained, settings.model.peft.dropout)
            encoder.tokenizer.save_pretrained(staging)
        log.info("wrote %s", folder / "adapter")
        weights = merged(source, trained)
    dtype = getattr(torch, settings.exp_manager.export_dtype)
    with writing(target) as staging:
        write_weights(staging, source, weights, dtype)
        write_config(staging, source, dtype, encoder.stop_ids, additions)
        encoder.tokenizer.save_pretrained(staging)
    log.info("wrote %s", target)
    return target
