"""Exports a run's result: `model/`, also `adapter/` after LoRA, their model cards, and an optional `.nemo` archive."""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nemo_aligner.config.settings import leaves
from nemo_aligner.disk.atomic import explaining_failure
from nemo_aligner.engine.merged_weights import FinalWeights
from nemo_aligner.models.export.hugging_face import write_config
from nemo_aligner.models.export.nemo import architecture_of
from nemo_aligner.models.export.tokenizer import write_tokenizer
from nemo_aligner.models.files import ModelFiles
from nemo_aligner.models.lora.peft import write_adapter
from nemo_aligner.models.source import ModelSource
from nemo_aligner.models.trained.notes import NOTES_KEY, ExportNotes
from nemo_aligner.runs.card import Card, write_card
from nemo_aligner.runs.folder import RunFolder
from nemo_aligner.runs.names import ADAPTER, CHECKPOINTS, MODEL
from nemo_aligner.runs.state import RunState
from nemo_aligner.runs.write_model import write_model
from nemo_aligner.runs.write_weights import write_final_weights
from nemo_aligner.training.algorithm import Algorithm
from nemo_aligner.training.settings import RunSettings, default_settings

_NAMED = re.compile(r"gpt_(sft|knowledge_distillation|\w+_actor)")


def export(algorithm: Algorithm[Any, Any], folder: RunFolder, state: RunState, best: RunState | None = None) -> None:
    """Write the trained model, its tokenizer and its card into the run's folder. Collective.

    `best` is the state of the step that `save_best_model` chose, whose weights the engine must hold.
    """
    engine, settings = algorithm.checkpointed["model"], algorithm.settings
    source, dtype = engine.source, getattr(torch, settings.exp_manager.export_dtype or str(state.precision))
    weights, ranks = FinalWeights(engine, algorithm.world, dtype), algorithm.world.group
    names = [ADAPTER, MODEL] if source.info.has_adapters else [MODEL]
    with explaining_failure(folder.model), ExitStack() as stack:

        def make_drafts() -> dict[str, Path]:
            with explaining_failure(folder.model):
                return stack.enter_context(
                    folder.exporting(replace(state, best_step=best.step if best else None), names)
                )

        drafts, adapter = ranks.first_does(make_drafts), weights.adapter()
        write_final_weights(drafts[MODEL], folder.model, weights, ranks)
        if not ranks.is_first:
            return
        if source.info.has_adapters:
            notes = {NOTES_KEY: export_notes(algorithm)}
            write_adapter(drafts[ADAPTER], source, adapter, settings.model.peft.dropout, notes)
        _write_small_files(algorithm, best or state, drafts, dtype)
    write_missing_archive(folder)


def export_notes(algorithm: Algorithm[Any, Any]) -> dict[str, Any]:
    """What a checkpoint or an adapter must record to be used as the exported model. Call it after `start`."""
    tokenizer, stop_ids = algorithm.encoder.formats.exported(algorithm.chat_format)
    source, config = algorithm.checkpointed["model"].source, algorithm.prepare_export(tokenizer, stop_ids)
    return ExportNotes.of(source, tokenizer, stop_ids, config, algorithm.dtype).model_dump(mode="json")


def _write_small_files(
    algorithm: Algorithm[Any, Any], state: RunState, drafts: Mapping[str, Path], dtype: torch.dtype
) -> None:
    """Write the model's config, and each draft's tokenizer and card."""
    source = algorithm.checkpointed["model"].source
    tokenizer, stop_ids = algorithm.encoder.formats.exported(algorithm.chat_format)
    additions, card = algorithm.prepare_export(tokenizer, stop_ids), _card(algorithm, state)
    write_config(drafts[MODEL], source, dtype, stop_ids, additions)
    if source.info.scalar_bias:
        written = ModelSource.open(ModelFiles(str(drafts[MODEL])))
        card = replace(card, score_bias=written.reader()("score.bias").tolist())
    for name, draft in drafts.items():
        write_tokenizer(draft, source, tokenizer)
        write_card(draft, card, is_adapter=name == ADAPTER)


def write_missing_archive(folder: RunFolder) -> None:
    """Write the exported model as a `.nemo` archive too, if one is asked for and is not there yet."""
    if archive := folder.missing_archive():
        write_model(ModelSource.open(ModelFiles(str(folder.model))), archive, "nemo")


def check_export(algorithm: Algorithm[Any, Any]) -> None:
    """Refuse, before training, an export that would fail after it."""
    if archive_name(algorithm.settings):
        architecture_of(algorithm.source)


def archive_name(settings: RunSettings) -> str | None:
    """The `.nemo` archive's path in the run's folder, as NeMo-Aligner names it. None if no archive is wanted."""
    if not settings.exp_manager.checkpoint_callback_params.save_nemo_on_train_end:
        return None
    default = "megatron_gpt" + (f"_{match[1]}" if (match := _NAMED.fullmatch(settings.base_config or "")) else "")
    return f"{CHECKPOINTS}/{settings.exp_manager.name or default}.nemo"


def _card(algorithm: Algorithm[Any, Any], state: RunState) -> Card:
    settings, given = algorithm.settings, algorithm.given
    shown_as: dict[str, Any] = {"model.encoder_seq_length": algorithm.sequence_length}
    if given.rewards:
        shown_as["reward.source"] = list(map(_name_of, given.rewards))
    if given.loss:
        shown_as[f"model.{settings.section}.{'preference_loss' if settings.section == 'dpo' else 'loss'}"] = _name_of(
            given.loss
        )
    if given.expert_loss:
        shown_as[f"model.{settings.section}.expert_loss"] = _name_of(given.expert_loss)
    defaults = dict(leaves(default_settings(settings).model_dump(mode="json")))
    data = {split: dataset.origins for split, dataset in algorithm.all_datasets().items()} | state.data_origins
    return Card(
        state, algorithm.checkpointed["model"].source, defaults, shown_as, data, algorithm.chat_format.uses_template
    )


def _name_of(given: str | Callable[..., Any]) -> str:
    inner = getattr(given, "func", given)  # unwrap a partial, whose repr would reveal its arguments
    return given if isinstance(given, str) else getattr(inner, "__name__", type(inner).__name__)
