"""The command line. Nothing heavy is imported here."""

import argparse
from itertools import pairwise
from typing import Any, NamedTuple

from nemo_aligner import __version__


class Flag(NamedTuple):
    key: str
    metavar: str
    help: str


class Command(NamedTuple):
    help: str
    flags: tuple[str, ...]
    trainer: str | None = None
    """Its name in the public API."""


FLAGS = {
    "--model": Flag("pretrained_checkpoint.restore_from_path", "NAME_OR_DIR", "a Hugging Face model"),
    "--train": Flag("model.data.data_prefix.train", "FILE", "training rows, as JSON Lines or a JSON array"),
    "--val": Flag("model.data.data_prefix.validation", "FILE", "validation rows"),
    "--out": Flag("exp_manager.explicit_log_dir", "DIR", "the run's folder; repeating the command resumes the run"),
    "--devices": Flag("trainer.devices", "N", "local ranks to start, on GPUs or else on the CPU"),
    "--reward": Flag("reward.source", "SPEC", "a reward model, a Transformers classifier, or file.py:function"),
}

_TRAINING = ("--model", "--train", "--val", "--out", "--devices")
COMMANDS = {
    "sft": Command("fine-tune on answers", _TRAINING, "SFTTrainer"),
    "rm": Command("train a reward model on preferences or labels", _TRAINING, "RewardModelTrainer"),
    "ppo": Command("optimise a policy against a reward", (*_TRAINING, "--reward"), "PPOTrainer"),
    "generate": Command("print a JSON line per row, with its prompt and response", ("--model", "--devices")),
    "score": Command("print a JSON line per row, with the reward that --model gives it", ("--model", "--devices")),
}

_EPILOG = (
    "Any other argument is a Hydra override, such as model.optim.lr=1e-5 or '~model.optim.sched'. The last one wins."
)


class _InOrder(argparse.Action):
    """Collects flags and overrides in one list, as they were typed."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        namespace.changes = [*namespace.changes, (flag, values)]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nemo-aligner", description="Align language models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        sub = commands.add_parser(name, help=command.help, description=command.help, epilog=_EPILOG, allow_abbrev=False)
        sub.set_defaults(changes=[])
        for flag in command.flags:
            sub.add_argument(flag, action=_InOrder, metavar=FLAGS[flag].metavar, help=FLAGS[flag].help)
        if not command.trainer:
            sub.add_argument("--input", required=True, metavar="FILE", help="rows, as JSON Lines or a JSON array")
        sub.add_argument("--config-path", default=".", metavar="DIR", help="the folder of --config-name")
        sub.add_argument("--config-name", metavar="NAME", help="a YAML recipe, applied before flags and overrides")
        sub.add_argument("--override", action=_InOrder, help=argparse.SUPPRESS)
    demo = commands.add_parser("demo", help="run SFT, reward training and PPO on built-in data")
    demo.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="NAME_OR_DIR")
    demo.add_argument("--out", metavar="DIR", help="where the three runs go; by default, a new folder under runs/")
    demo.add_argument("--steps", type=int, metavar="N", help="shorten each stage to N steps")
    return parser


def parse(arguments: list[str]) -> argparse.Namespace:
    """argparse loses the order between positionals and flags, so each override is given a flag of its own."""
    marked = arguments[:1]
    for previous, argument in pairwise(arguments):
        is_value = previous.startswith("--") and "=" not in previous
        is_override = arguments[0] in COMMANDS and not is_value and not argument.startswith("-")
        marked.append(f"--override={argument}" if is_override else argument)
    parser = build_parser()
    options, unknown = parser.parse_known_args(marked)
    if unknown:
        advice = f"See `nemo-aligner {options.command} --help`; other settings are written KEY=VALUE"
        parser.exit(2, f"error: {options.command} does not take {unknown[0]}. {advice}\n")
    return options
