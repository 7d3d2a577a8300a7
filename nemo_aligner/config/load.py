"""Loads settings by merging, in order: the schema's defaults, a base config, a YAML recipe and overrides."""

import copy
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_aligner.config import legacy
from nemo_aligner.config.files import BASE_CONFIGS, config_file
from nemo_aligner.config.overrides import Override
from nemo_aligner.config.settings import CommandSettings, Settings, fields, leaves, unknown_key, unused_keys, validate
from nemo_aligner.console import log
from nemo_aligner.errors import InputError
from nemo_aligner.redaction import HIDDEN


def _multiply(a: Any, b: Any) -> float:
    if text := next((each for each in (a, b) if isinstance(each, str)), None):
        raise ValueError(f"it follows a key that must be a number, not {text!r}")
    return a * b


_RESOLVERS = {"multiply": _multiply, "int_div": operator.floordiv, "subtract": operator.sub}

Tree = dict[str, Any]
C = TypeVar("C", bound=CommandSettings)


def load_settings(schema: type[C], overrides: Sequence[Override], quiet: bool = False) -> C:
    layers = _Layers(schema, overrides)
    tree, ignored, notices = layers.cleaned()
    if hidden := [key for key, value in leaves(tree) if HIDDEN in str(value)]:
        raise InputError(f"{hidden[0]} held a secret, which is never saved; give its value again on the command line")
    settings = validate(schema, tree)
    if quiet:
        return settings
    for notice in notices:
        log.warning("%s", notice)
    unused = tuple(f"{key}." for key in unused_keys(settings))
    ignored += [key for key in layers.changed() if f"{key}.".startswith(unused)]
    if ignored:
        log.warning("these keys have no effect here: %s", ", ".join(sorted(set(ignored))))
    return settings


def defaulted_keys(schema: type[CommandSettings], overrides: Sequence[Override]) -> set[str]:
    """The keys that the overrides leave at their defaults, except those whose default is an interpolation."""
    layers = _Layers(schema, overrides)
    return {
        key
        for key, value in leaves(layers.tree)
        if key not in layers.given and value == layers.defaults.get(key, MISSING) and "${" not in str(value)
    }


def with_values(tree: Tree, values: Mapping[str, Any]) -> Tree:
    """A copy of a nested mapping, with other values under some dotted keys."""
    tree = copy.deepcopy(tree)
    for key, value in values.items():
        _assign(tree, key, value)
    return tree


class _Layers:
    """The config tree while overrides are applied to it.

    An alias stays in the tree beside our key until interpolations, which may use either name, are resolved.
    """

    def __init__(self, schema: type[CommandSettings], overrides: Sequence[Override]) -> None:
        self.schema, self.known = schema, dict(fields(schema))
        self.tree: Tree = schema.model_construct().model_dump(mode="json")
        self.defaults: Tree = {}
        self.given: set[str] = set()
        """The keys that overrides have set, under both the alias and our name."""
        self.set_as: dict[str, str] = {}
        """Our key -> the name under which it was last set."""
        base: Any = schema.base_values()
        if schema.base_config:
            base = OmegaConf.to_container(OmegaConf.load(BASE_CONFIGS / config_file(schema.base_config)))
        for key, value in base.items():
            self._apply(Override(key, value))
        self.defaults, self.set_as = dict(leaves(self.tree)), {}
        self.given.clear()
        for override in overrides:
            self._apply(override)

    def _apply(self, override: Override) -> None:
        if override.delete:
            self._delete(override.key)
            return
        for key, value in leaves({override.key: override.value}):
            if value is None and self._is_section(key):
                for switch in legacy.SWITCHES.get(key, ()):
                    _assign(self.tree, f"{key}.{switch}", False)
                continue
            self._set(key, value)

    def _set(self, key: str, value: Any) -> None:
        if key in legacy.MIRRORED and not isinstance(value, str):
            key = _referent(key, dict(leaves(self.tree)).get(key)) or key
        _assign(self.tree, key, value)
        self.given.add(key)
        ours = self._alias(key) or key
        if ours != key:
            # A file may have both the alias and our key, with one blank or pointing at the other.
            is_blank = value == MISSING or (value is None and self.set_as.get(ours, key) != key)
            if is_blank or _referent(key, value) == ours:
                return
            # A relative interpolation must resolve in the alias's section, so point our key at the alias.
            _assign(self.tree, ours, f"${{{key}}}" if "${." in str(value) else value)
        self.set_as[ours] = key
        self.given.add(ours)

    def changed(self) -> list[str]:
        return [key for key, value in leaves(self.tree) if value != self.defaults.get(key)]

    def cleaned(self) -> tuple[Tree, list[str], list[str]]:
        """Resolve the tree. Returns it with only our keys, the keys dropped as having no effect, and notices."""
        for key, value in list(leaves(self.tree)):
            if value == MISSING and self._alias(key):  # given under our name, or missing there too
                _assign(self.tree, key, None)
        values, ignored, notices, caps = {}, [], [], {}
        resolved = dict(leaves(_resolve(self.tree)))
        legacy.check_validation_keys(resolved)
        for key, given in resolved.items():
            value, notice = legacy.substitute(key, given)
            notices += [notice] if notice else []
            if alias := self._alias(key):
                notices += [f"{key} was renamed; write {alias}"] if key in legacy.RENAMED else []
            elif key in self.known:
                values[key] = self.defaults.get(key) if legacy.asks_for_default(key, value) else value
            elif key in legacy.LENGTH_CAPS and not self.known.keys().isdisjoint(legacy.LENGTH_KEYS):
                caps[key] = value
            elif legacy.has_no_effect(key, value, self.schema.idle_keys):
                ignored.append(key)
            else:
                values[key] = value
        tree: Tree = {}
        for key, value in (values | self._capped(values, caps)).items():
            _assign(tree, key, value)
        return tree, ignored, notices

    def _capped(self, values: Tree, caps: Tree) -> Tree:
        rows, whole = legacy.LENGTH_KEYS
        for_rows = "model.data.seq_length" in caps or self.set_as.get(rows, rows) != rows
        if not (caps or for_rows):
            return {}
        key = next(key for key in legacy.LENGTH_KEYS if key in self.known)
        limits = {name: limit for name, limit in {key: values[key], **caps}.items() if limit is not None}
        for name, limit in limits.items():
            if type(limit) is not int or limit < 2:
                raise InputError(f"{name}={limit!r}: must be a whole number of tokens, from 2 up")
        limit = min(limits.values(), default=None)
        # NeMo-Aligner's row limits may exceed encoder_seq_length, which it takes from the model, so raise our default.
        if for_rows and limit and key == rows and whole in values and values[whole] == self.defaults[whole]:
            return {key: limit, whole: max(limit, values[whole])}
        return {key: limit}

    def _delete(self, key: str) -> None:
        """Apply `~key`: restore the default of a key or of a section's keys. An optional section is removed."""
        alias = self._alias(key)
        if not (alias or self._is_ours(key) or self._is_legacy(key)):
            raise unknown_key(key, self.schema)
        if self._is_section(key):
            for name in [name for name in self.known if name.rpartition(".")[0] == key]:
                self._delete(name)
            return
        for name in (key, alias) if alias else (key,):
            _assign(self.tree, name, self.defaults.get(name), delete=name not in self.defaults)

    def _alias(self, key: str) -> str | None:
        alias = None if key in self.known else legacy.alias_of(key, self.schema.aliases, self.schema.idle_keys)
        alias = alias and alias.replace("<a>", getattr(self.schema, "section", ""))
        return alias if alias and self._is_ours(alias) else None

    def _is_section(self, key: str) -> bool:
        """Whether `key` names a section that is always present. An optional section does not count."""
        return key in self.known and isinstance(self.known[key].default, Settings)

    def _is_ours(self, key: str) -> bool:
        """Whether `key` is in the schema, or is an entry of a schema key that holds a mapping."""
        parent = key.rpartition(".")[0]
        return key in self.known or (
            bool(parent) and self._is_ours(parent) and not any(name.startswith(f"{parent}.") for name in self.known)
        )

    def _is_legacy(self, key: str) -> bool:
        is_given = any(f"{name}.".startswith(f"{key}.") for name, _ in leaves(self.tree))
        try:
            return is_given or key in legacy.LENGTH_CAPS or legacy.has_no_effect(key, None, self.schema.idle_keys)
        except InputError:
            return True  # deleting an unsupported key is harmless


def _referent(key: str, value: Any) -> str | None:
    """If the value of `key` is a plain interpolation, the key that it points at."""
    if not (match := re.fullmatch(r"\$\{(\.*)([\w.]+)}", str(value))):
        return None
    dots, name = match.groups()
    return ".".join([*key.split(".")[: -len(dots)], name]) if dots else name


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
