"""Finds out what a model's name stands for. Whatever a user names as a model is opened here."""

from collections.abc import Sequence
from pathlib import Path

from nemo_aligner.errors import InputError
from nemo_aligner.models.files import IsAnAdapter, ModelFiles
from nemo_aligner.models.nemo.checkpoint import split_companion
from nemo_aligner.models.trained.adapter import AdapterFiles
from nemo_aligner.models.trained.checkpoint import STATE, RunCheckpointFiles
from nemo_aligner.models.trained.files import TrainedFiles, naming_a_base

_LONGEST_CHAIN = 32


def open_files(name: str, depth: int = 0) -> ModelFiles:
    """Open a Hugging Face, NeMo or Megatron model, an adapter, a checkpoint or a finished run's folder.

    `ADAPTER@MODEL` and `CHECKPOINT@MODEL` say where the base is now. `depth` counts the adapters on top of this model.
    """
    path, given_base = split_companion(name)

    def open_base(recorded: Sequence[str]) -> ModelFiles:
        if depth > _LONGEST_CHAIN:
            raise _Circle(f"{name} is its own base. {naming_a_base(path)}")
        problems = []
        for each in [given_base] if given_base else dict.fromkeys(recorded):
            try:
                return open_files(each, depth + 1)
            except _Circle:
                raise
            except InputError as error:
                problems.append(str(error))
        problem = problems[0] if problems else "its files name none"
        raise InputError(f"cannot open the base of {name}: {problem}. {naming_a_base(path)}")

    kind: type[AdapterFiles | RunCheckpointFiles] = AdapterFiles
    if (path / STATE).is_file() and not (path / "config.json").exists():
        kind = RunCheckpointFiles
    elif not (given_base and (path / "adapter_config.json").exists()):
        try:
            return ModelFiles(_exported_by(path) or name)
        except IsAnAdapter:
            pass
    files: TrainedFiles = kind(str(path) if given_base else name, open_base)
    files.location += f"@{files.base.location}" if given_base else ""
    return files


class _Circle(InputError):
    pass


def _exported_by(path: Path) -> str | None:
    """The model of the run in this folder, or None if it holds no run."""
    checkpoints = sorted(path.glob(f"checkpoints/step_*/{STATE}"))
    if (path / "config.json").exists() or not (checkpoints or (path / "run.json").exists()):
        return None
    if not (path / "model").is_dir():
        instead = f", or name a checkpoint, such as {checkpoints[-1].parent}" if checkpoints else ""
        raise InputError(f"the run in {path} has no model yet; repeat its command to finish it{instead}")
    return str(path / "model")
