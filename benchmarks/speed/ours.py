"""Each method in nemo_aligner, at its default layout. A function returns the seconds that the steps took."""

import json
import time
from itertools import count
from pathlib import Path
from typing import Any

import torch

import nemo_aligner
from benchmarks.speed.job import LEARNING_RATE, LORA_RANK, PPO_KL_PENALTY, Job
from benchmarks.speed.work import Work
from nemo_aligner.commands.generate import GenerateSettings
from nemo_aligner.commands.language_model import LanguageModel
from nemo_aligner.config.load import load_settings
from nemo_aligner.config.overrides import as_overrides
from nemo_aligner.data.encode.encoder import Context
from nemo_aligner.kernels.head import VocabularyShard, target_logprobs
from nemo_aligner.parallel.group import Group
from nemo_aligner.parallel.launch.job import launch
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rollout.responder import Responder


def _shared_keys(job: Job) -> dict[str, Any]:
    return {"trainer.precision": "bf16-mixed" if job.bf16 else 32, "model.implementation": job.implementation}


def _train(job: Job, work: Work, out: str, keys: dict[str, Any], **arguments: Any) -> float:
    keys |= _shared_keys(job) | {
        f"trainer.{job.method}.max_epochs": 1,
        "model.optim.lr": LEARNING_RATE,
        "model.global_batch_size": job.rows * job.each,
        "model.data.shuffle": False,
        "exp_manager.create_checkpoint_callback": False,
    }
    if job.lora:
        tuning = {"target_modules": ["all"], "adapter_dim": LORA_RANK}
        keys["model.peft"] = {"peft_scheme": "lora", "lora_tuning": tuning}
    trainer = getattr(nemo_aligner, f"{job.method.upper()}Trainer")
    run = Path(out, "run")
    trainer(job.model, work.rows, out=run, devices=job.cores or 1, overrides=keys | job.settings, **arguments).fit()
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert len(steps) == job.steps
    return sum(step["train/step_time"] for step in steps)


def sft(job: Job, work: Work, out: str) -> float:
    return _train(job, work, out, {})


dpo = sft  # a step's time includes that of its reference scores


def grpo(job: Job, work: Work, out: str) -> float:
    keys = {"num_rollout_samples": job.rows, "num_rollouts_per_prompt": job.each, "kl_penalty": 0.0}
    keys |= {"length_params.max_length": job.new_tokens, "offload_adam_states": False}
    return _train(job, work, out, {f"model.grpo.{key}": value for key, value in keys.items()}, reward=work.reward)


def ppo(job: Job, work: Work, out: str) -> float:
    keys = {
        "model.ppo.num_rollout_samples": job.rows,
        "model.ppo.mask_unfinished": False,
        "model.ppo.offload_adam_states": False,
        "model.ppo.length_params": {"min_length": job.new_tokens, "max_length": job.new_tokens},
        "trainer.ppo.initial_policy_kl_penalty": PPO_KL_PENALTY,
    }
    work.generated_in_full()
    return _train(job, work, out, keys, reward=work.reward_model(out))


def _respond(job: Job, work: Work, inference: dict[str, Any], warm_up: bool) -> float:
    keys = _shared_keys(job) | {"pretrained_checkpoint.restore_from_path": job.model, "model.inference": inference}
    settings = load_settings(GenerateSettings, as_overrides(keys))
    prompts = [work.ids(row) for row in work.rows for _ in range(job.each)]

    def timed(world: World) -> float:
        model, layout = LanguageModel(settings, world), settings.model
        responder = Responder(model.engine, world, layout, layout.inference, model.encoder, model.sequence_length)
        if warm_up:
            responder.respond([Context(ids[::-1]) for ids in prompts], count())
        started = time.perf_counter()
        answers = responder.respond([Context(ids) for ids in prompts], count())
        seconds = time.perf_counter() - started
        work.generated(prompts, [each.generated.tolist() for each in answers])
        return seconds

    return launch(timed, 1)


def generate(job: Job, work: Work, out: str) -> float:
    inference = {"sampling_params": {"use_greedy": True}, "length_params": {"max_length": job.new_tokens}}
    return _respond(job, work, inference, warm_up=False)


def rollouts(job: Job, work: Work, out: str) -> float:
    """A later rollout of a run: an earlier one, to other prompts, is not timed."""
    lengths = {"min_length": job.new_tokens, "max_length": job.new_tokens}
    return _respond(job, work, {"length_params": lengths}, warm_up=True)


def head(job: Job, work: Work, out: str) -> float:
    """The head alone, forward and backward. With one target, the peak is that of the weight and its gradient."""

    def timed(world: World) -> float:
        size, targets, width = job.settings["vocabulary"], job.settings["targets"], work.config.hidden_size
        with world.device:
            weight, hidden = torch.randn(size, width).mul_(0.02), torch.randn(targets, width, requires_grad=True)
            shard, tokens = VocabularyShard(weight, 0, Group(), torch.ones_like(weight)), torch.randint(size, [targets])
        started = time.perf_counter()
        target_logprobs(hidden, shard, tokens)[0].sum().backward()
        return time.perf_counter() - started

    return launch(timed, 1)
