"""The argument parser. It imports nothing heavy, so that `--help` is quick."""

import argparse
import sys
from itertools import pairwise
from typing import Any

from nemo_aligner import __version__
from nemo_aligner.cli import handlers
from nemo_aligner.cli.common_keys import describe_keys
from nemo_aligner.cli.table import COMMANDS, FLAGS, Command
from nemo_aligner.config.trl_names import TRL_NAMES

_SWITCHES = ("--dry-run", "--multirun", *(name for name, flag in FLAGS.items() if not flag.metavar))
"""The flags that take no value."""


class _InOrder(argparse.Action):
    """Collects flags and overrides in one list, as they were typed."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        namespace.changes = [*namespace.changes, (flag, values if self.nargs != 0 else True)]


def add_recipe_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="a YAML recipe, applied before flags and keys")
    parser.add_argument("--config-path", "-cp", metavar="DIR", help="the folder of the recipe and its config groups")
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="another such folder, searched after that one")


def _add_command(commands: Any, name: str, command: Command) -> argparse.ArgumentParser:
    sub = commands.add_parser(name, help=command.help, description=command.help, allow_abbrev=False)
    sub.epilog, sub.formatter_class = describe_keys(name), argparse.RawDescriptionHelpFormatter
    sub.set_defaults(changes=[], run=handlers.train if command.trainer else handlers.run_tool)
    for flag in command.flags:
        _, metavar, about = FLAGS[flag]
        sub.add_argument(flag, action=_InOrder, nargs=None if metavar else 0, metavar=metavar, help=about)
    add_recipe_flags(sub)
    sub.add_argument("--override", action=_InOrder, help=argparse.SUPPRESS)
    return sub


def _add_inspect(commands: Any) -> None:
    """Add `inspect`. It takes a whole training command, so that one can be checked exactly as it will be run."""
    about = "show rows as an algorithm will see them, with their lengths and warnings"
    inspect = commands.add_parser("inspect", help=about, description=about, allow_abbrev=False)
    algorithms = inspect.add_subparsers(dest="command", metavar="ALGORITHM", required=True)
    for name, command in COMMANDS.items():
        if command.trainer:
            sub = _add_command(algorithms, name, command._replace(help=f"show the rows of `{name}`"))
            sub.add_argument(
                "--rows", dest="inspected_rows", type=int, default=3, metavar="N", help="to show per split"
            )
            sub.set_defaults(run=handlers.inspect)
            sub.add_argument("--json", action="store_true", help="print a JSON line per usable training row instead")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nemo-aligner", description="Align language models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        sub = _add_command(commands, name, command)
        if command.trainer:
            sub.add_argument("--dry-run", action="store_true", help="print the layout, steps and memory, and stop")
            about = "run a job for each combination of KEY=a,b values, each in a folder under --out"
            sub.add_argument("--multirun", "-m", action="store_true", help=about)
    _add_inspect(commands)
    about = "convert a model between Hugging Face's form, a .nemo archive and a Megatron checkpoint"
    convert = commands.add_parser("convert", help=about, description=about, allow_abbrev=False)
    convert.add_argument("source", metavar="SOURCE", help="any of the three; CHECKPOINT@MODEL adds what one lacks")
    convert.add_argument("target", metavar="TARGET", help="a new archive if it ends in .nemo, or else a new folder")
    convert.add_argument("--to", choices=("hf", "nemo", "torch_dist"), help="the form; a folder's default is hf")
    convert.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="by default, the source's")
    convert.add_argument("--score-bias", choices=("keep", "drop"), help="of a reward head; Transformers ignores it")
    about = "draw runs' curves, times and samples on one page, with the settings in which they differ"
    report = commands.add_parser("report", help=about, description=about, allow_abbrev=False)
    report.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, finished or not, or a sweep's")
    report.add_argument("--output", default="report.html", metavar="FILE", help="the page; by default, ./report.html")
    demo = commands.add_parser("demo", help="run SFT, reward training and PPO on built-in data")
    demo.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="NAME_OR_DIR")
    demo.add_argument("--out", metavar="DIR", help="where the three runs go; by default, a new folder under runs/")
    demo.add_argument("--steps", type=int, metavar="N", help="shorten each stage to N steps")
    convert.set_defaults(run=handlers.convert)
    report.set_defaults(run=handlers.report)
    demo.set_defaults(run=handlers.demo)
    return parser


def parse(arguments: list[str]) -> argparse.Namespace:
    """Parse the arguments. Each override becomes a hidden flag, since argparse does not order positionals and flags."""
    if " ".join(arguments[:2]) in COMMANDS:
        arguments = [" ".join(arguments[:2]), *arguments[2:]]
    elif arguments and (group := [name for name in COMMANDS if name.startswith(f"{arguments[0]} ")]):
        steps = "".join(f"  nemo-aligner {name:20}{COMMANDS[name].help}\n" for name in group)
        asked = arguments[1:2] in (["-h"], ["--help"])
        print(
            f"{'' if asked else 'error: '}{arguments[0]} has these commands:\n{steps}",
            end="",
            file=sys.stdout if asked else sys.stderr,
        )
        sys.exit(0 if asked else 2)
    before, arguments = (arguments[:1], arguments[1:]) if arguments[:1] == ["inspect"] else ([], arguments)
    marked = [*before, *arguments[:1]]
    for previous, argument in pairwise(arguments):
        is_value = previous.startswith(("--", "-c")) and "=" not in previous and previous not in _SWITCHES
        is_override = arguments[0] in COMMANDS and not is_value and not argument.startswith("-")
        marked.append(f"--override={argument}" if is_override else argument)
    parser = build_parser()
    options, unknown = parser.parse_known_args(marked)
    if unknown:
        typed = " ".join([*before, options.command])
        advice = _trl_advice(options.command, unknown[0]) or (
            f"See `nemo-aligner {typed} --help`; other settings are written KEY=VALUE"
        )
        parser.exit(2, f"error: {typed} does not take {unknown[0].partition('=')[0]}. {advice}\n")
    return options


def _trl_advice(command: str, flag: str) -> str | None:
    """Our key for a flag of TRL's. Only such a flag pays for importing the command."""
    name = flag.lstrip("-").partition("=")[0].replace("-", "_")
    if name not in TRL_NAMES or command not in COMMANDS:
        return None
    from nemo_aligner.config.settings import advice_for_trl

    return f"{advice_for_trl(name, COMMANDS[command].schema())} Keys are written KEY=VALUE, without dashes"
