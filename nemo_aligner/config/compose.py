"""Turns a command line and its YAML files into overrides. Hydra chooses the files, and expands a sweep into jobs."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.errors import HydraException
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_aligner.config.files import BASE_CONFIGS, ConfigFolder, config_file
from nemo_aligner.config.overrides import Override, as_overrides, parse_override, parse_word
from nemo_aligner.config.settings import leaves
from nemo_aligner.errors import InputError

Changes = Sequence[str | Override]
"""A command line in the order typed: Hydra's overrides as text, and flags as `Override`s."""
_SWEEP_PARAMS = "hydra.sweeper.params."


class Recipe(NamedTuple):
    """The values of `--config-name`, `--config-path` and `--config-dir`."""

    name: str | None = None
    path: str | None = None
    extra: str | None = None


class SweepJob(NamedTuple):
    overrides: list[Override]
    swept: list[Override]
    """The job's value for each key or config group that the sweep varies."""


def compose(recipe: Recipe, changes: Changes) -> list[Override]:
    """The keys of the recipe and of the chosen config groups, and then the command line's."""
    from_files, rest = _read(recipe, changes) if any(recipe) else ([], changes)
    # Hydra's own keys have no effect, and their values may hold interpolations that only a Hydra program resolves.
    return [Override(x.key) if x.key.startswith("hydra.") else x for x in [*from_files, *as_overrides(rest)]]


def sweep_jobs(recipe: Recipe, changes: Changes) -> list[SweepJob]:
    """The jobs of `--multirun`, in Hydra's order. The recipe's `hydra.sweeper.params` precede the command line."""
    in_files, _ = _read(recipe, changes, is_sweep=True)
    params = [f"{x.key.removeprefix(_SWEEP_PARAMS)}={x.value}" for x in in_files if x.key.startswith(_SWEEP_PARAMS)]
    changes, loader = [*params, *changes], _loader(recipe)[0]
    words = {each: parse_word(each, loader) for each in changes if isinstance(each, str)}
    axes: dict[Any, str] = {text: word.get_key_element() for text, word in words.items() if word.is_sweep_override()}
    with _explained():
        (choices,) = BasicSweeper.split_arguments([words[each] for each in changes if isinstance(each, str)], None)
    if not choices:
        empty = next(text for text in axes if not list(words[text].sweep_string_iterator()))
        raise InputError(f"the sweep {empty!r} has no values. glob() matches the options of a config group")
    jobs = []
    for choice in choices:
        chosen = {text.partition("=")[0]: text for text in choice}
        own = compose(recipe, [chosen[axes[x]] if isinstance(x, str) and x in axes else x for x in changes])
        swept = [parse_override(chosen[key]) for key in dict.fromkeys(axes.values())]
        jobs.append(SweepJob([each for each in own if not each.key.startswith(_SWEEP_PARAMS)], swept))
    return jobs


def _read(recipe: Recipe, changes: Changes, is_sweep: bool = False) -> tuple[list[Override], Changes]:
    """The keys of the files that Hydra chooses, and the changes that do not choose a file.

    The files stay in order and are not merged here, since a later one may set the same key under another name.
    """
    loader, name = _loader(recipe)
    lines = {each: str(parse_word(each).input_line) for each in changes if isinstance(each, str)}
    with _explained():
        words, files = loader._parse_overrides_and_create_caching_repo(name, list(lines.values()))
        chosen = create_defaults_list(files, name, words, prepend_hydra=True, skip_missing=is_sweep)
        configs = [loader._load_single_config(each, files) for each in chosen.defaults]
    overrides: list[Override] = []
    for config in (each.config for each in configs if each.provider != "hydra"):
        for key, value in leaves(cast(dict[str, Any], OmegaConf.to_container(config))):
            if value != MISSING or not any(f"{each.key}.".startswith(f"{key}.") for each in overrides):
                overrides.append(Override(key, value))
    kept = {word.input_line for word in words if word in chosen.config_overrides or word.is_sweep_override()}
    return overrides, [each for each in changes if not isinstance(each, str) or lines[each] in kept]


def _loader(recipe: Recipe) -> tuple[ConfigLoaderImpl, str | None]:
    """Hydra's loader over the recipe's folders and then the base configs, and the recipe's name there."""
    typed = [recipe.path or (recipe.name and "."), recipe.extra]
    folders, name = [Path(each).expanduser() for each in typed if each], None
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise InputError(f"there is no config folder {missing[0]}; check --config-path and --config-dir")
    folders.append(BASE_CONFIGS)
    if recipe.name:
        places = [folder / config_file(recipe.name) for folder in folders]
        if not (file := next(filter(Path.is_file, places), None)):
            raise InputError(f"there is no config {places[0]}; check --config-path and --config-name")
        # Hydra would nest the keys of `sub/name` under `sub`, so search the file's own folder too.
        folders, name = folders if file.parent in folders else [file.parent, *folders], file.name
    search_path = create_config_search_path(None)
    for folder in folders:
        search_path.prepend("main", ConfigFolder.address(os.path.abspath(folder)), SearchPathQuery("schema"))
    return ConfigLoaderImpl(search_path), name


@contextmanager
def _explained() -> Iterator[None]:
    """Report Hydra's errors as one line, and drop its advice on migrating between its versions."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except RecursionError:
        raise InputError("the configs' `defaults` lists name each other in a circle; remove one entry") from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise InputError(" ".join(str(error).partition("Config search path:")[0].split())) from None
