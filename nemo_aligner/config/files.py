"""Reads YAML config files, for Hydra and for the commands' base configs."""

from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_aligner.errors import InputError

BASE_CONFIGS = Path(__file__).parent.parent / "conf"


def config_file(name: str) -> str:
    return name if name.endswith((".yaml", ".yml")) else f"{name}.yaml"


class ConfigFolder(FileConfigSource):
    """Hydra's reader of a folder. This one also reads `.yml` files, and its errors name the file."""

    _normalize_file_name = staticmethod(config_file)  # type: ignore[assignment]

    @staticmethod
    def scheme() -> str:
        return "folder"

    @classmethod
    def address(cls, path: str) -> str:
        """The entry of Hydra's search path that has this class read `path`."""
        SourcesRegistry.instance().register(cls)
        return f"{cls.scheme()}://{path}"

    def load_config(self, config_path: str) -> ConfigResult:
        file = config_file(config_path)
        try:
            result = super().load_config(config_path)
        except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
            raise InputError(f"cannot read the config {Path(self.path, file)}: {error}") from None
        if not isinstance(result.config, DictConfig):
            raise InputError(f"the config {Path(self.path, file)} must be a mapping of keys to values")
        # A user's `gpt_sft.yaml` may list `gpt_sft`, meaning the base config, which applies anyway.
        if OmegaConf.is_list(defaults := result.config.get("defaults")):
            entries = cast(list[Any], OmegaConf.to_container(defaults))
            result.config.defaults = [each for each in entries if config_file(str(each)) != file]
        return result
