"""One function for each kind of command. Each imports what it needs itself, so that `--help` stays quick."""

from argparse import Namespace
from typing import Any

from nemo_aligner.cli.table import COMMANDS
from nemo_aligner.console import is_first_process, log, speak


def train(options: Namespace) -> None:
    from nemo_aligner.cli.result_line import fit_and_print
    from nemo_aligner.cli.sweep import run_sweep
    from nemo_aligner.config.compose import sweep_jobs

    if options.multirun:
        jobs = sweep_jobs(*_typed(options))
        run_sweep(COMMANDS[options.command].load(), jobs, options.dry_run)
        return
    trainer = COMMANDS[options.command].load()(overrides=_overrides(options))
    if not options.dry_run:
        fit_and_print(trainer)
    elif is_first_process():
        print(trainer.dry_run(), flush=True)


def run_tool(options: Namespace) -> None:
    """Run a command that takes settings but does not train, such as `generate`, `eval` or a server."""
    COMMANDS[options.command].load().run(_overrides(options))


def inspect(options: Namespace) -> None:
    from nemo_aligner.commands.inspection import inspect

    inspect(COMMANDS[options.command].load().algorithm, _overrides(options), options.inspected_rows, options.json)


def convert(options: Namespace) -> None:
    from nemo_aligner.commands.convert import convert

    speak(True)
    convert(options.source, options.target, options.to, options.dtype, options.score_bias)


def report(options: Namespace) -> None:
    from nemo_aligner.commands.report import write_report

    speak(True)
    print(write_report(options.runs, options.output), flush=True)


def demo(options: Namespace) -> None:
    from nemo_aligner.commands.demo.pipeline import run_demo

    run_demo(options.model, options.out, options.steps)


def _overrides(options: Namespace) -> list[Any]:
    from nemo_aligner.config.compose import compose

    return compose(*_typed(options))


def _typed(options: Namespace) -> tuple[Any, list[Any]]:
    """The command's YAML recipe, and its flags and arguments in the order typed."""
    from nemo_aligner.config.compose import Recipe
    from nemo_aligner.config.overrides import literal

    command = COMMANDS[options.command]
    changes = [x if flag == "--override" else literal(command.key_of(flag), x) for flag, x in options.changes]
    for flag in ("--train", "--val", "--reward"):
        if len({value for each, value in options.changes if each == flag}) > 1:
            speak(is_first_process())
            key = command.key_of(flag)
            log.warning("only the last %s counts. To combine several, write '%s=[FIRST,SECOND]'", flag, key)
    return Recipe(options.config_name, options.config_path, options.config_dir), changes
