"""Starting runs, and reading what they wrote."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import nemo_aligner
from nemo_aligner.batch.outputs import Outputs
from nemo_aligner.batch.sample import Sample, ints
from nemo_aligner.cli.table import COMMANDS
from nemo_aligner.config.compose import Recipe, compose
from nemo_aligner.data.dataset import Conversion
from nemo_aligner.data.preparer import Preparer
from nemo_aligner.data.splits import split_records
from nemo_aligner.engine.base import Training
from nemo_aligner.engine.create import create_engine
from nemo_aligner.engine.schedule import Schedule
from nemo_aligner.engine.settings import EngineSettings
from nemo_aligner.losses.base import Objective, Totals
from nemo_aligner.models.files import ModelFiles
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.mesh import World
from tests.helpers import tiny

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}
TRAINERS = {name: getattr(nemo_aligner, command.trainer) for name, command in COMMANDS.items() if command.trainer}
GROUPED = ("grpo", "chord", "reinforce", "rs")
ROWS = {
    "sft": tiny.chat_rows,
    "rm": tiny.pair_rows,
    "ppo": tiny.prompt_rows,
    "dpo": tiny.pair_rows,
    "kto": tiny.marked_rows,
    "spin": tiny.chat_rows,
    "steerlm2": tiny.steered_rows,
    "distill": tiny.chat_rows,
    **dict.fromkeys(GROUPED, tiny.prompt_rows),
}
STEP_RATE = 8.0  # large, so that a gradient survives being read off the weights
LORA = {
    "model.peft.peft_scheme": "lora",
    "model.peft.lora_tuning.target_modules": ["all"],
    "model.peft.lora_tuning.adapter_dim": 3,
    "model.peft.lora_tuning.alpha": 6,
}
SGD = {"model.optim.name": "sgd", "model.optim.lr": 0.05, "~model.optim.sched": None}
PPO = {
    "model.ppo.num_rollout_samples": 8,
    "model.ppo.length_params.max_length": 12,
    "model.ppo.sampling_params.end_strings": ["a", "t"],
    "model.ppo.num_logged_samples": 8,
}


def section(algorithm):
    return TRAINERS[algorithm].algorithm.schema.section


def own_keys(algorithm, **keys):
    return {f"model.{algorithm}.{key}": value for key, value in keys.items()}


def layout(tp=1, pp=1, dp=1, cp=1, **model):
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, **model}
    sizes |= {"context_parallel_size": cp} if cp > 1 else {}
    return {"trainer.devices": tp * pp * dp * cp, **{f"model.{key}": value for key, value in sizes.items()}}


def train(algorithm, model, out, *overrides, rows=None, **arguments):
    """Three steps of 8 rows, unless the overrides say otherwise."""
    merged = {"trainer.max_steps": 3, "model.global_batch_size": 8, "trainer.precision": 32}
    merged["exp_manager.create_tensorboard_logger"] = False
    if algorithm == "spin":
        merged["model.spin.length_params.max_length"] = 6
    if algorithm in GROUPED:  # four prompts with three responses each, in one update
        del merged["model.global_batch_size"]
        merged |= {key.replace("ppo", algorithm): value for key, value in PPO.items()}
        merged |= own_keys(algorithm, num_rollout_samples=4, num_rollouts_per_prompt=3)
    if algorithm == "chord":
        arguments.setdefault("expert", tiny.chat_rows(7, seed=2))
    if algorithm == "ppo":
        merged |= PPO
    if algorithm in (*GROUPED, "ppo"):
        arguments.setdefault("reward", tiny.count_letter)
    for each in overrides:
        merged = {key: value for key, value in merged.items() if key not in each} | each  # the last wins
    rows = ROWS[algorithm](20) if rows is None else rows
    return TRAINERS[algorithm](model, rows, out=out, overrides=merged, **arguments).fit()


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_json(path):
    return json.loads(Path(path).read_text())


def snapshot(folder):
    """All that is under a folder: each file's bytes, each link's target, and None for a folder."""

    def content(path):
        return os.readlink(path).encode() if path.is_symlink() else path.read_bytes() if path.is_file() else None

    return {str(path.relative_to(folder)): content(path) for path in Path(folder).rglob("*")}


def series(run, name):
    return [line[name] for line in lines(Path(run) / "metrics.jsonl") if name in line]


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def assert_same_run(run, expected, exact=False):
    """Equal metrics, apart from times, and equal generated text and weights."""
    ours, theirs = (lines(Path(each) / "metrics.jsonl") for each in (run, expected))
    for line, wanted in zip(ours, theirs, strict=True):
        names, own = ({name for name in x if "time" not in name and "per_second" not in name} for x in (wanted, line))
        assert own == names
        for name in names:
            # The gap is one token's, not a mean. The timing of tools alone changes its batch, and so moves it by 7e-6.
            rounding = 1e-4 if name.endswith("logprob_gap") else 1e-5
            close = wanted[name] if exact else pytest.approx(wanted[name], rel=1e-4, abs=rounding)
            assert line[name] == close, f"{name} at step {line['step']}"
    ours, theirs = (
        [(line["prompt"], line["response"]) for line in lines(Path(each) / "samples.jsonl")] for each in (run, expected)
    )
    assert ours == theirs
    tolerance = {"rtol": 0, "atol": 0} if exact else TOLERANCE
    torch.testing.assert_close(weights(Path(run) / "model"), weights(Path(expected) / "model"), **tolerance)


def prepare_splits(data, given=None, convert=lambda record: record.prompt, kind=str, pulse=None):
    """Each split's data set, without an algorithm."""
    conversion, preparer = Conversion(convert, kind, key={}), Preparer(data, pulse)
    return {
        split: preparer.prepare(split, each, conversion) for split, each in split_records(data, given or {}).items()
    }


def open_engine(model, world=None, trainable=False, dtype=torch.float32, implementation="auto", **keys):
    settings = EngineSettings(**keys)
    training = Training(settings, Schedule(settings.optim, 100), None, 0) if trainable else None
    return create_engine(
        ModelSource.open(ModelFiles(str(model)), implementation), settings, world or World(CPU), dtype, training
    )


def sample(tokens, first_target=1):
    return Sample(tokens=ints(tokens), sources=ints(range(first_target - 1, len(tokens) - 1)))


def applied(loss, samples, values, entropy=None):
    """The loss on these outputs of a whole batch, and its metrics."""
    totals = Totals(Counter(loss.counts(samples)))
    total, sums = Objective(loss, loss.counts(samples))(Outputs(samples, values, entropy))
    totals.add({label: each.item() for label, each in sums.items()})
    return total, totals.metrics(loss)


def transformers_logprobs(model, tokens, temperature=1.0):
    ids = torch.tensor([list(tokens)])
    logprobs = (model(ids).logits[0, :-1].float() / temperature).log_softmax(-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0]


def transformers_sum(model, prompt, answer):
    """The log-prob of some ids after others."""
    return transformers_logprobs(model, [*prompt, *answer])[len(prompt) - 1 :].sum()


def assert_sgd_step(result, model, loss):
    """The run's last step, without clipping or decay, has this Transformers model's loss and gradient."""
    loss.backward()
    assert result.metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    trained = dict(type(model).from_pretrained(result.model).named_parameters())
    ours = {name: (start - trained[name]) / STEP_RATE for name, start in model.named_parameters()}
    theirs = {name: start.grad for name, start in model.named_parameters()}
    largest = max(gradient.abs().max().item() for gradient in theirs.values())
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4 * largest)


def one_step(algorithm):
    """Keys for `assert_sgd_step`."""
    keys = {"trainer.max_steps": 1, f"trainer.{section(algorithm)}.gradient_clip_val": 0, "model.data.shuffle": False}
    return SGD | keys | {"model.optim.lr": STEP_RATE, "model.optim.weight_decay": 0}


def python_path():
    """For a child process: the repository, and whatever this one was given."""
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def python(*words):
    return [sys.executable, *map(str, words)]


def start_command(*arguments, launcher=None, environment=None, **options):
    variables = {**os.environ, "OMP_NUM_THREADS": "1", **(environment or {})}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": variables, **options}
    words = [*(launcher or python("-m", "nemo_aligner")), *map(str, arguments)]
    return subprocess.Popen(words, start_new_session=True, **options)


def session_members(process):
    """The live processes that a command started."""
    members = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, session = stat.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        if int(session) == process.pid and state != "Z":
            members.append(int(stat.parent.name))
    return members


def wait_until(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


def read_config(path):
    """A YAML recipe, after those that its `defaults` list names, as a list of overrides."""
    return compose(Recipe(path.name, str(path.parent)), [])
