"""Layers of configuration, merged in order: the schema's defaults, a base config, a recipe, overrides."""

import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_aligner.config import legacy
from nemo_aligner.config.overrides import Override
from nemo_aligner.config.settings import CommandSettings, Settings, fields, leaves, unknown_key, validate
from nemo_aligner.console import log
from nemo_aligner.errors import InputError

BASE_CONFIGS = Path(__file__).parent.parent / "conf"


def _multiply(a: Any, b: Any) -> float:
    if text := next((each for each in (a, b) if isinstance(each, str)), None):
        raise ValueError(f"it follows a key that must be a number, not {text!r}")
    return a * b


_RESOLVERS = {"multiply": _multiply, "int_div": operator.floordiv, "subtract": operator.sub}

Tree = dict[str, Any]
C = TypeVar("C", bound=CommandSettings)


def read_config(path: Path) -> list[Override]:
    """A YAML file as overrides. Its `defaults` list may name files beside it, or base configs."""
    try:
        tree = OmegaConf.to_container(OmegaConf.load(path))
    except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"cannot read the config {path}: {error}") from None
    if not isinstance(tree, dict):
        raise InputError(f"the config {path} must be a mapping of keys to values")
    parents = [find_config(str(name), path.parent, but=path) for name in tree.pop("defaults", []) if name != "_self_"]
    inherited = [override for parent in parents for override in read_config(parent)]
    return inherited + [Override(str(key), value) for key, value in tree.items()]


def find_config(name: str, folder: Path, but: Path | None = None) -> Path:
    file = name if name.endswith((".yaml", ".yml")) else f"{name}.yaml"
    for candidate in (folder / file, BASE_CONFIGS / file):
        if candidate.is_file() and candidate != but:
            return candidate
    raise InputError(f"there is no config {folder / file}; check --config-path and --config-name")


def load_settings(schema: type[C], overrides: Sequence[Override]) -> C:
    known, base = dict(fields(schema)), schema.base_config

    def alias_of(key: str) -> str | None:
        return None if key in known else legacy.alias_of(key, schema.aliases)

    tree = schema.model_construct().model_dump(mode="json")
    for override in read_config(find_config(base, BASE_CONFIGS)) if base else ():
        _apply(tree, override, known, {}, alias_of)
    defaults = dict(leaves(tree))
    for override in overrides:
        if (
            override.delete
            and override.key not in known
            and not (alias_of(override.key) or _is_legacy(override.key, schema))
        ):
            raise unknown_key(override.key, schema)
        _apply(tree, override, known, defaults, alias_of)

    cleaned: Tree = {}
    ignored = []
    for key, value in leaves(_resolve(tree)):
        if alias_of(key):
            continue
        if key not in known and legacy.has_no_effect(key, value, schema.idle_keys):
            ignored.append(key)
        else:
            _assign(cleaned, key, value)
    settings = validate(schema, cleaned)
    if ignored:
        log.warning("these keys have no effect here: %s", ", ".join(ignored))
    return settings


def _is_legacy(key: str, schema: type[CommandSettings]) -> bool:
    try:
        return legacy.has_no_effect(key, None, schema.idle_keys)
    except InputError:
        return True  # deleting an unsupported key asks for nothing


def _apply(
    tree: Tree,
    override: Override,
    known: Mapping[str, Any],
    defaults: Mapping[str, Any],
    alias_of: Callable[[str], str | None],
) -> None:
    """Deleting a key restores its default. So does deleting a section, unless the section is optional."""
    for key, value in leaves({override.key: None if override.delete else override.value}):
        if value is None and key in known and isinstance(known[key].default, Settings):
            for name in defaults if override.delete else ():
                if name.startswith(f"{key}."):
                    _assign(tree, name, defaults[name])
            continue
        # An alias is written under both names until interpolations, which may use either, are resolved.
        alias = alias_of(key)
        for name in (key, alias) if alias and value != f"${{{alias}}}" else (key,):
            if override.delete and name in defaults:
                _assign(tree, name, defaults[name])
            else:
                _assign(tree, name, value, override.delete)


def _assign(tree: Tree, key: str, value: Any, delete: bool = False) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(tree.get(section), dict):
            if delete:
                return
            tree[section] = {}
        tree = tree[section]
    if delete:
        tree.pop(name, None)
    else:
        tree[name] = value


def _resolve(tree: Tree) -> Tree:
    for name, function in _RESOLVERS.items():
        if not OmegaConf.has_resolver(name):
            OmegaConf.register_new_resolver(name, function)
    try:
        return cast(Tree, OmegaConf.to_container(OmegaConf.create(tree), resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
