"""The table of commands that take settings, and of the flags that are shorthand for config keys."""

import importlib
from typing import Any, NamedTuple


class Flag(NamedTuple):
    """A command-line flag that sets one config key."""

    key: str
    metavar: str
    help: str


class Command(NamedTuple):
    """A command's help text, its flags, and the trainer or tool that runs it."""

    help: str
    flags: tuple[str, ...]
    trainer: str | None = None
    """For a training command, the name of its trainer class."""
    tool: str | None = None
    """For any other command, the object whose `run` takes the overrides, as `module.name`."""
    own_keys: tuple[tuple[str, str], ...] = ()
    """(flag, key) pairs for flags that set a different key in this command than in `FLAGS`."""

    def load(self) -> Any:
        """Import its trainer class or its tool."""
        module, _, name = f"nemo_aligner.{self.trainer or self.tool}".rpartition(".")
        return getattr(importlib.import_module(module), name)

    def schema(self) -> Any:
        """Import the class of its settings."""
        return (self.load() if self.tool else self.load().algorithm).schema

    def key_of(self, flag: str) -> str:
        return dict(self.own_keys).get(flag, FLAGS[flag].key)


FLAGS = {
    "--model": Flag(
        "pretrained_checkpoint.restore_from_path", "NAME_OR_DIR", "a model, an adapter, a run or one of its checkpoints"
    ),
    "--train": Flag(
        "model.data.data_prefix.train", "FILE", "JSON, CSV, TSV or Parquet rows: a file, glob, folder or hub data set"
    ),
    "--val": Flag("model.data.data_prefix.validation", "FILE", "validation rows; or set model.data.validation_share"),
    "--out": Flag("exp_manager.explicit_log_dir", "DIR", "the run's folder; repeating the command resumes the run"),
    "--devices": Flag("trainer.devices", "N", "local ranks to start, on GPUs or else on the CPU"),
    "--reward": Flag(
        "reward.source", "SPEC", "a reward model or classifier, file.py:function, http://host:port, math or judge"
    ),
    "--expert": Flag("model.chord.expert_file", "FILE", "SFT rows, with an expert's answers"),
    "--teacher": Flag("teacher.restore_from_path", "NAME_OR_DIR", "the teacher, unless the rows hold its logits"),
    "--input": Flag("input_path", "FILE", "JSON, CSV, TSV or Parquet rows: a file, glob, folder or hub data set"),
    "--output": Flag("output_path", "FILE", "where the lines go; by default to standard output, or for eval nowhere"),
    "--attributes": Flag("model.inference.attributes", "LABEL", "SteerLM values, such as helpfulness:4,verbosity:0"),
    "--base": Flag("steerlm2.base_model", "NAME_OR_DIR", "the model to compare with, or SteerLM's unconditioned one"),
    "--system": Flag("chat.system", "TEXT", "the system message"),
    "--json": Flag("as_json", "", "print JSON in place of text"),
    "--host": Flag("inference.host", "ADDRESS", "where to listen; any but the default, 127.0.0.1, needs a token"),
    "--port": Flag("inference.port", "N", "by default, 5555 for a reward model, 5556 for a critic, 8000 to generate"),
}

_TRAINING = ("--model", "--train", "--val", "--out", "--devices")
_ONLINE = (*_TRAINING, "--reward")
_FILES = ("--input", "--output")
_INFERENCE = ("--model", *_FILES, "--devices")
_SERVING = ("--model", "--host", "--port", "--devices")
COMMANDS = {
    "sft": Command("fine-tune on answers", _TRAINING, "SFTTrainer"),
    "rm": Command("train a reward model on preferences or labels", _TRAINING, "RewardModelTrainer"),
    "dpo": Command("train on preference pairs, with DPO, IPO or RPO", _TRAINING, "DPOTrainer"),
    "kto": Command("train on answers that are each marked good or bad", _TRAINING, "KTOTrainer"),
    "spin": Command("prefer the data's answers to the model's own", _TRAINING, "SPINTrainer"),
    "steerlm2": Command("train on the rows of `steerlm sample`", _TRAINING, "SteerLM2Trainer"),
    "distill": Command("match a teacher's token probabilities", (*_TRAINING, "--teacher"), "DistillationTrainer"),
    "ppo": Command("optimise a policy against a reward", _ONLINE, "PPOTrainer"),
    "grpo": Command("optimise a policy by comparing each prompt's responses", _ONLINE, "GRPOTrainer"),
    "chord": Command("GRPO mixed with SFT on an expert's answers", (*_ONLINE, "--expert"), "CHORDTrainer"),
    "reinforce": Command("REINFORCE with a leave-one-out baseline", _ONLINE, "ReinforceTrainer"),
    "rs": Command("fine-tune on the best of each prompt's responses", _ONLINE, "RejectionSamplingTrainer"),
    "generate": Command(
        "print a JSON line per row, with its prompt and response",
        (*_INFERENCE, "--attributes"),
        tool="commands.generate.GENERATE",
    ),
    "score": Command(
        "print a JSON line per row, with the reward that --model gives it", _INFERENCE, tool="commands.score.SCORE"
    ),
    "eval": Command(
        "compare a model or a run with its base, on held-out rows",
        ("--model", "--base", *_FILES, "--val", "--reward", "--devices", "--json"),
        tool="commands.evaluation.command.EvalCommand",
        own_keys=(("--base", "eval.base_model"),),
    ),
    "chat": Command(
        "talk to a model in the terminal, alone or beside --base (`auto`: the model that it was trained from)",
        ("--model", "--base", "--system"),
        tool="commands.chat.command.ChatCommand",
        own_keys=(("--base", "chat.base_model"),),
    ),
    "topk": Command("write a teacher's likeliest tokens, as rows for `distill`", _INFERENCE, tool="commands.topk.TOPK"),
    "serve reward": Command("serve a reward model on Triton", _SERVING, tool="serve.reward.RewardService"),
    "serve critic": Command(
        "serve PPO's critic on Triton, with its reward model",
        (*_SERVING, "--out"),
        tool="serve.critic.server.CriticServer",
    ),
    "serve generate": Command(
        "serve OpenAI-style completions, chat and rollouts", _SERVING, tool="serve.generation.server.GenerationServer"
    ),
    "steerlm regression": Command("turn ratings into rows for `rm`", _FILES, tool="commands.steerlm.REGRESSION"),
    "steerlm chat": Command("turn ratings into labelled dialogues for `sft`", _FILES, tool="commands.steerlm.CHAT"),
    "steerlm annotate": Command(
        "label dialogues with an attribute model", _INFERENCE, tool="commands.steerlm.ANNOTATE"
    ),
    "steerlm sample": Command(
        "sample and score responses, as rows for `steerlm2`",
        (*_INFERENCE, "--reward", "--base", "--attributes"),
        tool="commands.steerlm_sample.SAMPLE",
    ),
}
