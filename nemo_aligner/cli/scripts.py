"""Entry points for the scripts in `examples/nlp`, which look for their config where Hydra would."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from nemo_aligner.cli.main import exit_status, main
from nemo_aligner.cli.parser import add_recipe_flags
from nemo_aligner.config.compose import Recipe, compose
from nemo_aligner.config.files import config_file
from nemo_aligner.config.overrides import Override
from nemo_aligner.console import is_first_process, speak
from nemo_aligner.errors import InputError


def run_command(command: str, script: str, config: str, *presets: str) -> int:
    """Run a `nemo-aligner` command with the script's arguments, and return its exit status.

    `config` is the script's default config, relative to the script. `presets` are overrides applied before the user's.
    """
    typed, rest = _config_flags().parse_known_args()
    recipe: list[str] = []

    def find() -> None:
        flags = zip(("name", "path", "dir"), _recipe(typed, script, config), strict=True)
        recipe.extend(f"--config-{flag}={value}" for flag, value in flags if value)

    return exit_status(find) or main([*command.split(), *recipe, *presets, *rest])


def run_with_overrides(work: Callable[[Sequence[Override]], None], script: str, config: str, about: str | None) -> int:
    """Call `work` with the script's config and overrides, for a script that has no `nemo-aligner` command."""
    parser = argparse.ArgumentParser(description=about, parents=[_config_flags()], allow_abbrev=False)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    typed = parser.parse_intermixed_args()
    return run_function(lambda: work(compose(_recipe(typed, script, config), typed.overrides)))


def run_function(work: Callable[[], None]) -> int:
    speak(is_first_process())
    return exit_status(work)


def _config_flags() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=Path(sys.argv[0]).name, add_help=False, allow_abbrev=False)
    add_recipe_flags(parser)
    return parser


def _recipe(typed: argparse.Namespace, script: str, config: str) -> Recipe:
    """Find the script's config. A relative --config-path is tried beside the script, then in the working directory."""
    home, own = Path(script).resolve().parent, Path(config)
    file, path = config_file(typed.config_name or own.name), Path(typed.config_path or ".").expanduser()
    is_typed = typed.config_path or typed.config_name
    folders = [home / (path if typed.config_path else own.parent), *([Path.cwd() / path] if is_typed else [])]
    for folder in folders:
        if (folder / file).is_file():
            return Recipe(file, str(folder), typed.config_dir)
    if not is_typed:  # the script may have been copied without its config
        return Recipe(extra=typed.config_dir)
    if typed.config_dir:
        return Recipe(file, str(next(filter(Path.is_dir, folders), path)), typed.config_dir)
    places = dict.fromkeys(str(folder / file) for folder in folders)
    raise InputError(f"there is no config {' or '.join(places)}; check --config-path and --config-name")
