"""Each method in TRL, and generation in Transformers. A function returns the seconds that the steps took."""

import time
from typing import Any

import torch
import trl
from datasets import Dataset, disable_caching
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    ContinuousBatchingConfig,
    GenerationConfig,
    TrainerCallback,
)

from benchmarks.speed.job import LEARNING_RATE, LORA_RANK, PPO_KL_PENALTY, Job
from benchmarks.speed.work import LONGEST, Work

disable_caching()
ON_GPU = torch.cuda.is_available()


def _now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(TrainerCallback):
    """As in ours, the logging and fetching between steps do not count. PPO alone does not say when a step begins."""

    seconds, steps = 0.0, 0

    def on_step_begin(self, *arguments: Any, **named: Any) -> None:
        self.started = _now()

    on_train_begin = on_step_begin

    def on_step_end(self, *arguments: Any, **named: Any) -> None:
        self.seconds, self.steps = self.seconds + _now() - self.started, self.steps + 1
        self.on_step_begin()


def _frozen_dtype(job: Job) -> torch.dtype:
    return torch.bfloat16 if job.bf16 else torch.float32


def _model(job: Job, dtype: torch.dtype = torch.float32) -> Any:
    return AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype).to("cuda" if ON_GPU else "cpu")


def _arguments(job: Job, out: str) -> dict[str, Any]:
    """In bf16, both sides keep fp32 weights for the optimiser."""
    return {
        "output_dir": out,
        "gradient_accumulation_steps": job.rows * job.each // job.settings["per_device_train_batch_size"],
        "num_train_epochs": 1,
        "learning_rate": LEARNING_RATE,
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "bf16": job.bf16,
        "use_cpu": not ON_GPU,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        **job.settings,
    }


def _train(trainer_class: Any, job: Job, work: Work, config: Any, **arguments: Any) -> float:
    clock = Clock()
    arguments = {
        "model": _model(job),
        "train_dataset": Dataset.from_list(work.rows),
        "peft_config": LoraConfig(r=LORA_RANK, target_modules="all-linear") if job.lora else None,
        **arguments,
    }
    trainer_class(args=config, processing_class=work.tokenizer, callbacks=[clock], **arguments).train()
    assert clock.steps == job.steps
    return clock.seconds


def sft(job: Job, work: Work, out: str) -> float:
    return _train(trl.SFTTrainer, job, work, trl.SFTConfig(max_length=None, **_arguments(job, out)))


def dpo(job: Job, work: Work, out: str) -> float:
    ahead = []

    class Trainer(trl.DPOTrainer):
        def _precompute_ref_logps(self, *arguments: Any, **named: Any) -> Any:
            started = _now()
            dataset = super()._precompute_ref_logps(*arguments, **named)
            ahead.append(_now() - started)
            return dataset

    lengths = [max(len(prompt + answer) for prompt, answer in work.exchanges(row)) for row in work.rows]
    rows = Dataset.from_list(work.rows).add_column("length", lengths)  # for grouping
    scored = None if ON_GPU else 1  # pairs are scored in the file's order, and on a CPU padding costs more than calls
    config = trl.DPOConfig(
        max_length=None, remove_unused_columns=False, precompute_ref_batch_size=scored, **_arguments(job, out)
    )
    seconds = _train(Trainer, job, work, config, train_dataset=rows)
    assert len(ahead) == job.settings.get("precompute_ref_log_probs", False)
    return seconds + sum(ahead)


def _cache_for(sequences: int, tokens: int) -> dict[str, int]:
    """Room for all of them. By default it would take half the machine's memory."""
    # Transformers 5.17 has no `page_size`, and later releases take `block_size` as its old name.
    return {"block_size": 64, "num_blocks": max(sequences * (tokens // 64 + 2), 64), "max_batch_tokens": LONGEST}


def grpo(job: Job, work: Work, out: str) -> float:
    longest = max(len(work.ids(row)) for row in work.rows) + job.new_tokens
    config = trl.GRPOConfig(
        num_generations=job.each,
        max_completion_length=job.new_tokens,
        beta=0.0,
        shuffle_dataset=False,
        transformers_continuous_batching_config=_cache_for(job.rows * job.each, longest),
        **_arguments(job, out),
    )
    return _train(trl.GRPOTrainer, job, work, config, reward_funcs=work.reward)


def ppo(job: Job, work: Work, out: str) -> float:
    from trl.experimental.ppo import PPOConfig, PPOTrainer  # 1.12 is the last release that has them

    config = PPOConfig(
        total_episodes=len(work.rows),
        response_length=job.new_tokens,
        local_rollout_forward_batch_size=job.rows,
        num_ppo_epochs=1,
        num_sample_generations=0,
        temperature=1.0,
        kl_coef=PPO_KL_PENALTY,
        tf32=ON_GPU or None,  # its rollouts are outside autocast
        **_arguments(job, out),
    )
    folder, policy = work.reward_model(out), _model(job)
    policy.generation_config.eos_token_id = None
    work.tokenizer.padding_side = "left"
    work.tokenizer.pad_token = work.tokenizer.convert_ids_to_tokens(0)  # it must differ from the template's tokens
    frozen = _frozen_dtype(job)
    reward, value = (
        AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype) for dtype in (frozen, torch.float32)
    )
    prompts = Dataset.from_list([{"input_ids": work.ids(row)} for row in work.rows])
    work.generated_in_full()
    models = {"model": policy, "ref_model": _model(job, frozen), "reward_model": reward, "value_model": value}
    return _train(PPOTrainer, job, work, config, train_dataset=prompts, eval_dataset=prompts, **models)


def generate(job: Job, work: Work, out: str) -> float:
    model, end = _model(job, _frozen_dtype(job)), work.tokenizer.eos_token_id
    config = GenerationConfig(max_new_tokens=job.new_tokens, do_sample=False, eos_token_id=end, pad_token_id=end)
    prompts, answers, started = sorted(map(work.ids, work.rows), key=len), [], _now()
    if size := job.settings.get("batch"):
        for first in range(0, len(prompts), size):
            batch = {"input_ids": prompts[first : first + size]}
            padded = work.tokenizer.pad(batch, padding_side="left", return_tensors="pt").to(model.device)
            for ids in model.generate(**padded, generation_config=config)[:, padded["input_ids"].shape[1] :].tolist():
                answers.append(ids[: ids.index(end) + 1] if end in ids else ids)
    else:
        cache = _cache_for(len(prompts), sum(map(len, prompts)) // len(prompts) + job.new_tokens)
        outputs = model.generate_batch(prompts, config, ContinuousBatchingConfig(**cache)).values()
        prompts, answers = [each.prompt_ids for each in outputs], [each.generated_tokens for each in outputs]
        assert len(answers) == len(work.rows) and all(answers)
    seconds = _now() - started
    work.generated(prompts, answers)
    return seconds
