"""A run's checkpoints: what is in one, which to resume from, and which to keep."""

import difflib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from torch import Tensor

from nemo_aligner.data.order import Position
from nemo_aligner.engine.base import Counters, Engine
from nemo_aligner.errors import InputError
from nemo_aligner.losses.base import Metrics
from nemo_aligner.models.export import save_tensors
from nemo_aligner.models.hub import open_weights
from nemo_aligner.parallel.group import Group
from nemo_aligner.parallel.pieces import Piece
from nemo_aligner.training.folder import discard, writing
from nemo_aligner.training.settings import ExperimentSettings
from nemo_aligner.training.tensor_store import load_pieces, save_pieces

FORMAT_VERSION = 1


@dataclass
class RunState:
    """All of a checkpoint but its tensors. No random state is needed: every seed is derived from these numbers."""

    algorithm: str
    data_fingerprint: str
    settings: dict[str, Any]
    step: int = 0
    position: Position = field(default_factory=Position)
    consumed_samples: int = 0
    metrics: Metrics = field(default_factory=dict)
    counters: dict[str, Counters] = field(default_factory=dict)
    model_fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the models that a resumed run reads from their own files."""
    adapters: dict[str, str] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION


_STATE = TypeAdapter(RunState)


def read_state(checkpoint: Path) -> RunState:
    path = checkpoint / "state.json"
    try:
        saved = json.loads(path.read_bytes())
        if saved["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{checkpoint} has format version {saved['format_version']}; upgrade nemo_aligner to read it"
            )
        return _STATE.validate_python(saved)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{checkpoint} is damaged or not a checkpoint: cannot read state.json ({str(error).splitlines()[0]}). "
            "Remove it to resume from the one before"
        ) from None


def read_saved_tensors(checkpoint: Path) -> dict[str, Tensor]:
    path = checkpoint / "algorithm.safetensors"
    return {name: tensor.clone() for name, tensor in open_weights(path).items()} if path.exists() else {}


def _pieces(engines: Mapping[str, Engine]) -> Iterator[Piece]:
    for role, engine in engines.items():
        for piece in engine.state():
            yield replace(piece, part=replace(piece.part, name=f"{role}.{piece.part.name}"))


class Checkpoints:
    def __init__(self, run_folder: Path, settings: ExperimentSettings, ranks: Group) -> None:
        self.folder, self.settings, self.ranks = run_folder / "checkpoints", settings, ranks
        self.keep = settings.checkpoint_callback_params

    def to_resume(self) -> Path | None:
        saved, named = self._saved(), self.settings.resume_from_checkpoint
        if saved and not self.settings.resume_if_exists:
            raise InputError(f"{self.folder} is not empty and exp_manager.resume_if_exists is false; give a new --out")
        if named and Path(named).resolve() in [path.resolve() for path in saved[:-1]]:
            raise InputError(f"{self.folder} has checkpoints after {named}; to branch off from it, give a new --out")
        if not (saved or named or self.settings.resume_ignore_no_checkpoint):
            raise InputError(f"{self.folder} has no checkpoint and exp_manager.resume_ignore_no_checkpoint is false")
        return saved[-1] if saved else Path(named) if named else None

    def load(self, checkpoint: Path, state: RunState, engines: Mapping[str, Engine]) -> None:
        """A frozen model that the saved run did not need keeps the weights that it was created with."""
        present = {role: engine for role, engine in engines.items() if role in state.counters}
        load_pieces(checkpoint, _pieces(present))
        for role, engine in present.items():
            engine.counters = state.counters[role]
            engine.restored()

    def save(self, state: RunState, engines: Mapping[str, Engine], tensors: dict[str, Tensor]) -> Path:
        state.counters = {role: engine.counters for role, engine in engines.items()}
        target = self.folder / f"step_{state.step:08}"
        with writing(target, publishes=self.ranks.is_first) as staging:
            save_pieces(staging, _pieces(engines), self.ranks)
            if self.ranks.is_first:
                (staging / "state.json").write_bytes(_STATE.dump_json(state, indent=2))
                if tensors:
                    save_tensors(tensors, staging / "algorithm.safetensors")
        if self.ranks.is_first:
            self._prune()
        return target

    def check_monitor(self, metrics: Metrics) -> None:
        """Refuse a metric that is missing although others with its prefix are logged."""
        names = [name.replace("/", "_") for name in metrics]
        monitor = self.keep.monitor.replace("/", "_")
        prefix = next((each for each in ("train_", "val_", "rollout_") if monitor.startswith(each)), "")
        if monitor not in names and any(name.startswith(prefix) for name in names):
            nearest = difflib.get_close_matches(monitor, names, n=1, cutoff=0)[0]
            raise InputError(
                f"exp_manager.checkpoint_callback_params.monitor={monitor} is not logged. Did you mean '{nearest}'?"
            )

    def steps(self) -> list[int]:
        return [int(path.name.removeprefix("step_")) for path in self._saved()]

    def _saved(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("step_*") if path.name.removeprefix("step_").isdigit())

    def _prune(self) -> None:
        monitor = self.keep.monitor.replace("/", "_")
        mode = self.keep.mode or ("max" if "acc" in monitor or "reward" in monitor else "min")

        def merit(checkpoint: Path) -> float:
            try:
                metrics = {name.replace("/", "_"): value for name, value in read_state(checkpoint).metrics.items()}
            except InputError:
                return -math.inf
            return metrics[monitor] * (1 if mode == "max" else -1) if monitor in metrics else -math.inf

        newest_first = self._saved()[::-1]
        if self.keep.save_top_k >= 0:
            for checkpoint in sorted(newest_first, key=merit, reverse=True)[self.keep.save_top_k :]:
                if checkpoint != newest_first[0]:
                    discard(checkpoint)
