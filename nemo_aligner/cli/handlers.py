"""One function for each kind of command. Each imports what it needs itself, so that `--help` stays quick."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import nemo_aligner
from nemo_aligner.cli.table import COMMANDS
from nemo_aligner.console import is_first_process, log, speak

_HEADLINE_METRICS = ("train/loss", "rollout/rewards", "val/loss", "val/acc", "val/rewards", "val/distance")


def train(options: Namespace) -> None:
    from nemo_aligner.training.result import Interrupted

    trainer = COMMANDS[options.command].load()(overrides=_overrides(options))
    if options.dry_run:
        if is_first_process():
            print(trainer.dry_run(), flush=True)
        return
    try:
        _print_result(trainer.fit())
    except Interrupted as interrupted:
        _print_result(interrupted.result)
        raise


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
    """The command's overrides: the YAML recipe's first, then flags and arguments in the order typed."""
    from nemo_aligner.config.load import find_config, read_config
    from nemo_aligner.config.overrides import literal, parse_override

    command = COMMANDS[options.command]
    overrides = read_config(find_config(options.config_name, Path(options.config_path))) if options.config_name else []
    for flag, value in options.changes:
        overrides.append(parse_override(value) if flag == "--override" else literal(command.key_of(flag), value))
    for flag in ("--train", "--val", "--reward"):
        if len({value for each, value in options.changes if each == flag}) > 1:
            speak(is_first_process())
            key = command.key_of(flag)
            log.warning("only the last %s counts. To combine several, write '%s=[FIRST,SECOND]'", flag, key)
    return overrides


def _print_result(result: "nemo_aligner.Result") -> None:
    line = {"out": str(result.out), "model": result.model and str(result.model), "step": result.step}
    optional: dict[str, Any] = {"stopped": result.stopped, "ended_by": result.ended_by, "best_step": result.best_step}
    optional |= {name: result.metrics.get(name) for name in _HEADLINE_METRICS}
    if is_first_process():
        print(json.dumps(line | {name: value for name, value in optional.items() if value is not None}), flush=True)
