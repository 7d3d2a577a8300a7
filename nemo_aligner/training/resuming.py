"""Decides whether a command starts a new run, resumes the one in its folder, or is refused as a mismatch."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_aligner.config.load import with_values
from nemo_aligner.config.settings import leaves
from nemo_aligner.console import log
from nemo_aligner.data.encode.tokens import rules_hash, vocabulary_hash
from nemo_aligner.disk.atomic import has_content
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.errors import InputError
from nemo_aligner.models.fingerprint import adapter_fingerprint, fingerprint, has_fingerprint
from nemo_aligner.models.lora.adapters import describe_adapters
from nemo_aligner.models.opening import open_files
from nemo_aligner.models.source import ModelSource
from nemo_aligner.redaction import HIDDEN, without_secrets
from nemo_aligner.runs.folder import RunFolder
from nemo_aligner.runs.settings import Monitor
from nemo_aligner.runs.state import ENCODING_VERSION, START_ADAPTER, RunState, read_state
from nemo_aligner.training.algorithm import Algorithm
from nemo_aligner.training.old_encoding import first_changed_row

_MODEL_KEY, _BRANCH_KEY = "pretrained_checkpoint.restore_from_path", "exp_manager.resume_from_checkpoint"
_OUT_KEY = "exp_manager.explicit_log_dir"
# Keys that say where files are and how the work is divided. They do not affect the trained weights.
_KEYS_THAT_KEEP_THE_RESULT = re.compile(
    rf"exp_manager\..+|trainer\.(devices|num_nodes)|\w+\.({'|'.join(LayoutSettings.model_fields)})"
    r"|trainer\.\w+\.trt_llm\.(reshard|tensor_model_parallel_size)"
    r"|(pretrained_checkpoint|model\.peft)\.restore_from_path|model\.data\.(data_prefix\..+|index_mapping_dir)"
)


def initial_state(algorithm: Algorithm[Any, Any]) -> RunState:
    """The state at step 0 of a new run with this command's settings, model and data. Collective."""
    settings, source, encoder = algorithm.settings, algorithm.source, algorithm.encoder
    values, unset = without_secrets(settings.model_dump(mode="json")), algorithm.given.defaulted_keys
    fingerprints = {"model": fingerprint(source.files, algorithm.world.group)}
    if adapter := settings.model.peft.restore_from_path:
        fingerprints[START_ADAPTER] = adapter_fingerprint(adapter)
    setup = {
        **source.info.architecture,
        "config.json": _short_hash(json.dumps(source.files.raw_config, sort_keys=True, default=str)),
        "quantization": settings.model.quantization or "null",
        "vocabulary": vocabulary_hash(encoder.tokenizer),
        "tokenizer": rules_hash(encoder.tokenizer),
        "chat template": _short_hash(str(encoder.formats.exported_template(algorithm.chat_format))),
    }
    return RunState(
        settings.section,
        algorithm.datasets["train"].fingerprint,
        values,
        model_fingerprints=fingerprints,
        data_origins={split: dataset.origins for split, dataset in algorithm.datasets.items()},
        setup=setup,
        unlogged=[],
        defaults={key: value for key, value in leaves(values) if key in unset and HIDDEN not in str(value)},
        precision=str(algorithm.dtype).removeprefix("torch."),
        encoding_version=ENCODING_VERSION,
    )


def state_to_go_on_from(
    algorithm: Algorithm[Any, Any], fresh: RunState, folder: RunFolder, checkpoint: Path | None
) -> RunState:
    """The state to continue from: the checkpoint's, else a finished run's, else `fresh`.

    Raises if the saved state belongs to a run with another algorithm, model or data.
    """
    done = folder.exported
    is_own = checkpoint is not None and checkpoint.parent.parent == folder.path
    if done and not (is_own or (checkpoint and _value(done, _BRANCH_KEY) == _value(fresh, _BRANCH_KEY))):
        return _without_checkpoint(done, fresh, folder)
    if checkpoint is None:
        return fresh
    saved = read_state(checkpoint)
    if saved.algorithm != fresh.algorithm:
        raise InputError(f"{checkpoint} is from a run of {saved.algorithm}, not {fresh.algorithm}; give a new --out")
    if saved.encoding_version < ENCODING_VERSION and (row := first_changed_row(algorithm)):
        _refuse_changed_encoding(checkpoint, saved.step, algorithm.settings.limits()[0], row, folder)
    else:
        _refuse_other_data(checkpoint, saved, fresh)
        saved.encoding_version = ENCODING_VERSION
    _refuse_other_setup(checkpoint, saved.setup, fresh.setup)
    _refuse_other_start(checkpoint, saved, fresh, algorithm.source)
    return replace(saved, model_fingerprints=saved.model_fingerprints | fresh.model_fingerprints, setup=fresh.setup)


def is_finished(folder: RunFolder, fresh: RunState, total: int, checkpoint: Path | None) -> bool:
    """Whether the folder already has the model that this command asks for.

    Raises if it has another trained model and no checkpoint to continue from.
    """
    if not (done := folder.exported):
        return False
    before, now = ((_value(x, "exp_manager.export_dtype") or done.precision, _best_by(x)) for x in (done, fresh))
    if total <= done.step and before == now and has_content(folder.model):
        return True
    if done.step and not checkpoint:
        raise _would_replace_model(folder)
    return False


def _best_by(state: RunState) -> Monitor | None:
    """The metric that chooses the exported step, or None if that is the last."""
    keys = (f"exp_manager.checkpoint_callback_params.{key}" for key in ("save_best_model", "monitor", "mode"))
    is_on, name, mode = (_value(state, key) for key in keys)
    return Monitor.of(name, mode) if is_on else None


def with_this_commands_settings(state: RunState, fresh: RunState, will_train: bool) -> RunState:
    """Return `state` with this command's settings, and warn of those that changed.

    If nothing will be trained, the state keeps the settings that produced its weights.
    """
    is_own = _value(state, _OUT_KEY) == _value(fresh, _OUT_KEY)
    if is_own and (branch_point := _value(state, _BRANCH_KEY)):  # the key is ignored once a run has checkpoints
        fresh = replace(fresh, settings=with_values(fresh.settings, {_BRANCH_KEY: branch_point}))
    changed = _changed_settings(state, fresh)
    earlier = {key: before for key, (before, _) in changed.items() if not _KEYS_THAT_KEEP_THE_RESULT.fullmatch(key)}
    if not will_train:
        if idle := {key: changed[key] for key in earlier if not key.endswith(("max_steps", "max_epochs"))}:
            log.warning("nothing is trained, so these changes have no effect: %s", "; ".join(_described(idle)))
        return replace(
            state, settings=with_values(fresh.settings, earlier), precision=state.precision or fresh.precision
        )
    if changed:
        changes = "; ".join(_described(changed))
        log.warning("the weights are the checkpoint's, but these settings have changed: %s", changes)
    for split in {**state.data_origins, **fresh.data_origins}.keys() - {"train"}:
        before, now = (each.data_origins.get(split, {}) for each in (state, fresh))
        if list(before.values()) != list(now.values()):  # a file that only moved shows as a changed setting
            changes = "; ".join(_changed_files(before, now))
            log.warning("the %s data has changed, so earlier scores do not compare: %s", split, changes)
    history = state.earlier_settings | ({state.step: earlier} if earlier else {})
    return replace(
        state,
        settings=fresh.settings,
        earlier_settings=history,
        data_origins=fresh.data_origins,
        precision=fresh.precision,
    )


def check_started_models(algorithm: Algorithm[Any, Any], state: RunState, checkpoint: Path | None) -> None:
    """Record the models that `start` opened in `state`, and refuse any that differ from the saved run's. Collective."""
    for role, source in algorithm.rereads.items():
        now = fingerprint(source.files, algorithm.world.group)
        if not has_fingerprint(source, state.model_fingerprints.get(role, now)):
            raise _another_model(checkpoint, role, source.files.name)
        state.model_fingerprints[role] = now
        if source.files is not algorithm.source.files:  # the policy's architecture is in `state.setup`
            architecture = _short_hash(repr(source.info.architecture))
            if state.model_fingerprints.setdefault(f"{role}'s architecture", architecture) != architecture:
                raise _another_model(checkpoint, role, source.files.name)
    for role, engine in algorithm.checkpointed.items():
        adapters = describe_adapters(engine.source)
        if role != "reference" and state.adapters.setdefault(role, adapters) != adapters:
            raise InputError(
                f"the {role} in {checkpoint} has {state.adapters[role]}, but the settings ask for {adapters}. "
                "Restore the peft keys to resume, or give a new --out"
            )


def _without_checkpoint(done: RunState, fresh: RunState, folder: RunFolder) -> RunState:
    """Handle a finished run that has no checkpoint: accept the same command again, and refuse any other."""
    is_same_start = (done.data_fingerprint, done.setup) == (fresh.data_fingerprint, fresh.setup) and all(
        done.model_fingerprints.get(role) == fresh.model_fingerprints.get(role) for role in ("model", START_ADAPTER)
    )
    if is_same_start and done.step == 0:
        return fresh
    changed = (
        key
        for key in _changed_settings(done, fresh)
        if key == _BRANCH_KEY or not _KEYS_THAT_KEEP_THE_RESULT.fullmatch(key)
    )
    if not is_same_start or any(changed):
        raise _would_replace_model(folder)
    return done


def _would_replace_model(folder: RunFolder) -> InputError:
    return InputError(
        f"{folder.path} holds a finished model and no checkpoint to go on from, so this command would replace that "
        "model; give a new --out"
    )


def _refuse_changed_encoding(checkpoint: Path, step: int, limit: int | None, row: str, folder: RunFolder) -> None:
    """Refuse to train on from a checkpoint whose rows are now encoded differently. Exporting it is allowed."""
    if limit is None or limit > step:
        raise InputError(
            f"{checkpoint} is from a release that turned some rows into other tokens (see the changelog), so the run "
            f"cannot go on as it began. The first is {row}. To go on from its weights, repeat the command with "
            f"trainer.max_steps={step}, which exports them, and start a new run with --model {folder.model} and a new "
            "--out"
        )


def _refuse_other_data(checkpoint: Path, saved: RunState, fresh: RunState) -> None:
    if saved.data_fingerprint != fresh.data_fingerprint:
        files = _changed_files(saved.data_origins.get("train", {}), fresh.data_origins["train"])
        raise InputError(
            f"the training data has changed since {checkpoint} was saved, so the run's place in it is lost:\n"
            + "".join(f"  {change}\n" for change in (*files, *_described(_changed_settings(saved, fresh))))
            + "Restore the data and length limit to resume, or give a new --out to train on this data"
        )


def _refuse_other_setup(checkpoint: Path, saved: Mapping[str, str], now: Mapping[str, str]) -> None:
    """Refuse to resume with another tokenizer, chat template or architecture.

    If config.json is the same, the architecture is too, even if another version of Transformers reads it differently.
    """
    changed = {name: (saved[name], value) for name, value in now.items() if saved.get(name, value) != value}
    is_same_config = saved.get("config.json") == now["config.json"]
    changed.pop("config.json", None)
    if (before := saved.get("implementation", repr("native"))) != now["implementation"] and is_same_config:
        raise InputError(
            f"{checkpoint} names its tensors for another implementation; set model.implementation={before}"
        )
    if (before := saved.get("quantization", "null")) != now["quantization"]:
        raise InputError(f"{checkpoint} was trained on a base in another precision; set model.quantization={before}")
    if changed.keys() & {"vocabulary", "tokenizer"}:
        problem = "the tokenizer has changed since {} was saved, so its weights would read other tokens"
    elif changed.pop("chat template", None):
        problem = "the chat template has changed since {} was saved, so the run would teach two formats"
    elif changed and not is_same_config:
        raise InputError(
            f"{checkpoint} is from another model ({'; '.join(_described(changed))}). Restore that model to resume, or "
            "give a new --out"
        )
    else:
        return
    raise InputError(f"{problem.format(checkpoint)}. Restore it to resume, or give a new --out")


def _refuse_other_start(checkpoint: Path, saved: RunState, fresh: RunState, source: ModelSource) -> None:
    """Refuse a start model or adapter whose weights differ from those that the run began with. Its path may differ."""
    known, path = saved.model_fingerprints.get("model"), _value(saved, _MODEL_KEY)
    if known is None and os.path.exists(path):  # release 0.1.0 saved no fingerprint after full fine-tuning
        known = fingerprint(source.files if path == source.files.name else open_files(path))
    if known and not has_fingerprint(source, known):
        raise _another_model(checkpoint, "model", source.files.name)
    before, now = (each.model_fingerprints.get(START_ADAPTER) for each in (saved, fresh))
    if before != now and "tokenizer" in saved.setup:  # release 0.1.0 saved no adapter fingerprint
        raise InputError(
            f"the run in {checkpoint} began from {'another' if before else 'no'} adapter. Restore "
            "model.peft.restore_from_path to resume, or give a new --out"
        )


def _another_model(checkpoint: Path | None, role: str, name: str) -> InputError:
    return InputError(
        f"{checkpoint} is from another model: {name} is not the model that its run read the {role}'s pretrained "
        "weights from. Restore that model to resume, or give a new --out"
    )


def _value(state: RunState, key: str) -> Any:
    return dict(leaves(state.settings)).get(key)


def _changed_settings(saved: RunState, fresh: RunState) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each changed key. Keys that the saved settings lack are ignored."""

    def compare(before: Any, now: Any, key: str) -> Iterator[tuple[str, tuple[Any, Any]]]:
        if isinstance(before, dict) and isinstance(now, dict) and not key.endswith(("kwargs", "columns")):
            for name in filter(before.__contains__, now):
                yield from compare(before[name], now[name], f"{key}.{name}".lstrip("."))
        elif before != now:
            yield key, (before, now)

    return dict(sorted(compare(saved.settings, fresh.settings, "")))


def _changed_files(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    pairs = {name: (before.get(name, "not used"), now.get(name, "not used")) for name in {**before, **now}}
    return _described({name: pair for name, pair in pairs.items() if pair[0] != pair[1]})


def _described(changes: Mapping[str, tuple[Any, Any]]) -> list[str]:
    return [f"{name}: {before} -> {now}" for name, (before, now) in changes.items()]


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
