"""Finding the weights and NeMo's config in a `.nemo` archive or a Megatron checkpoint."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from nemo_aligner.errors import InputError
from nemo_aligner.models.nemo.archive import Region, damaged, open_members, within
from nemo_aligner.models.nemo.formats import read_distributed, read_state_dicts

CONFIG, WEIGHTS = "model_config.yaml", "model_weights"
_LATEST = "latest_checkpointed_iteration.txt"
_SIBLING = re.compile(r"\$\{(?:\.|model\.)?(\w+)\}")


def is_checkpoint(name: str) -> bool:
    path, _ = split_companion(name)
    if not path.is_dir():
        return path.suffix == ".nemo" or (
            path.is_file() and path.name.endswith((".tar", ".tar.gz", ".tgz", ".nemo.gz"))
        )
    if (path / "config.json").exists() and any(path.glob("*model*.safetensors")):
        return False
    return (path / CONFIG).exists() or (path / _LATEST).exists() or any(map(_is_distributed, (path, path / "weights")))


def split_companion(name: str) -> tuple[Path, str | None]:
    """Split `CHECKPOINT@MODEL` into its two parts, unless a file has that whole name."""
    for at in (match.start() for match in re.finditer("@", name) if not os.path.exists(os.path.expanduser(name))):
        if os.path.exists(path := os.path.expanduser(name[:at])) or path.endswith(".nemo"):
            return Path(path), name[at + 1 :] or None
    return Path(name).expanduser(), None


def _is_distributed(folder: Path) -> bool:
    marker = folder / "metadata.json"
    return marker.is_file() and b"sharded_backend" in marker.read_bytes()


class Checkpoint:
    """A `.nemo` archive or a Megatron checkpoint. Opening it lists its files and tensors, but reads no weights."""

    def __init__(self, name: str) -> None:
        path, self.companion = split_companion(name)
        """The Hugging Face model named after `@`, which supplies what the checkpoint lacks."""
        if not path.exists():
            raise InputError(f"the archive {path} does not exist")
        self.path, self.label, self.location = path, str(path), str(path.resolve())
        if self.companion:
            local = Path(self.companion).expanduser()
            self.location += f"@{local.resolve() if local.exists() else self.companion}"
        self.members = open_members(_latest(path) if (path / _LATEST).is_file() else path)
        if tops := [each.removesuffix(f"/{CONFIG}") for each in self.members if each.endswith(f"/{CONFIG}")]:
            self.members = self.members if CONFIG in self.members else within(self.members, tops[0])
        self.config = _read_config(self.members[CONFIG]) if CONFIG in self.members else None
        """NeMo's config, or None for a bare Megatron checkpoint."""

        folders = (within(self.members, WEIGHTS), within(self.members, "weights"), self.members)
        if distributed := next((each for each in folders if "metadata.json" in each), folders[0]):
            self.tensors = read_distributed(distributed, self.label)
        elif self.config is None:
            raise InputError(f"{path} is not a .nemo archive or a distributed checkpoint: it has no {CONFIG}")
        else:
            gated = str(self.config.get("activation")).endswith("glu")
            self.tensors = read_state_dicts(self.members, self.label, gated)


def _latest(folder: Path) -> Path:
    """The folder of the latest iteration, which Megatron-LM records in a text file."""
    note = (folder / _LATEST).read_text(errors="replace").strip()
    path = folder / (f"iter_{int(note):07}" if note.isdecimal() else "release")
    if not _is_distributed(path):
        raise InputError(f"{path} is not a torch_dist or zarr checkpoint; Megatron-LM saves one with --ckpt-format")
    return path


def _read_config(region: Region) -> dict[str, Any]:
    """Parse NeMo's config, dropping null keys, since null means the default."""
    try:
        config = yaml.safe_load(region.read())
    except yaml.constructor.ConstructorError as error:
        raise InputError(f"{region.label} is refused: it is more than plain YAML ({error.problem})") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise damaged(region.label, " ".join(str(error).split())) from None
    if not isinstance(config, dict):
        raise damaged(region.label, "it holds no settings")
    config = config["cfg"] if isinstance(config.get("cfg"), dict) else config  # as Lightning's hparams.yaml has it
    for key, value in config.items():
        if isinstance(value, str) and (sibling := _SIBLING.fullmatch(value)):
            config[key] = config.get(sibling[1], value)
    return {key: value for key, value in config.items() if value is not None}
