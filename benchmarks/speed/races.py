"""The work that both sides do, and the settings that the peer is tried at."""

from dataclasses import dataclass, replace
from typing import Any

from benchmarks.speed.job import Job

GROUPED = "grouped by length", {"train_sampling_strategy": "group_by_length"}
FLAT = "padding-free", {"padding_free": True}
CACHED = "cached reference", {"precompute_ref_log_probs": True}
CONTINUOUS = "continuous batching", {"use_transformers_continuous_batching": True}


@dataclass(frozen=True)
class Race:
    title: str
    job: Job
    peers: dict[str, dict[str, Any]]
    side: str = "peers"
    """The module that runs the peer."""


def _trl(*options: tuple[Any, ...]) -> dict[str, dict[str, Any]]:
    """Each option is a micro-batch size and some of the switches above."""
    return {
        ", ".join([f"TRL, micro-batch {size}", *(name for name, _ in switches)]): {
            "per_device_train_batch_size": size,
            **{key: value for _, keys in switches for key, value in keys.items()},
        }
        for size, *switches in options
    }


def _transformers(*batches: int) -> dict[str, dict[str, Any]]:
    padded = {f"`generate`, {size} at a time by length": {"batch": size} for size in batches}
    return padded | {"`generate_batch`": {}}


def _llama_cpp() -> dict[str, dict[str, Any]]:
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    return {
        "llama.cpp, fp32 cache, a request for each response": {"flags": exact, "grouped": False},
        "llama.cpp, fp32 cache, a request for each prompt": {"flags": exact, "grouped": True},
        "llama.cpp, flash attention, a request for each prompt": {"flags": ["-fa", "on"], "grouped": True},
    }


def on_cpu(base: Job) -> dict[str, Race]:
    sft, dpo = replace(base, method="sft", rows=16, steps=3), replace(base, method="dpo", rows=8)
    grpo = replace(base, method="grpo", rows=4, each=8, new_tokens=128)
    long = replace(grpo, rows=2, new_tokens=64, prompt_tokens=512)
    generate = replace(base, method="generate", rows=64, steps=1, new_tokens=128)
    rollouts = replace(grpo, method="rollouts", steps=1, prompt_tokens=128)
    pair_settings = _trl((1,), (1, CACHED), (2, CACHED, GROUPED))
    return {
        "sft": Race("SFT", sft, _trl((1,), (2, GROUPED), (2, FLAT), (4, FLAT))),
        "dpo": Race("DPO", dpo, pair_settings),
        "short": Race("DPO, short prompts", replace(dpo, least_shared=True), pair_settings),
        "grpo": Race("GRPO", grpo, _trl((2,), (4,), (2, CONTINUOUS))),
        "long": Race("GRPO, long prompts", long, _trl((1,), (1, CONTINUOUS))),
        "generate": Race("Generation", generate, _transformers(16, 32)),
        "rollouts": Race("Rollouts", rollouts, _llama_cpp(), side="llama_cpp"),
        "ppo": Race("PPO", replace(base, method="ppo", rows=16, new_tokens=64), _trl((2,), (4,))),
        "lora": Race("SFT with LoRA", replace(sft, lora=True), _trl((1,), (2, FLAT))),
        "bf16": Race("SFT in bf16", replace(sft, bf16=True), _trl((1,), (2, FLAT), (4, FLAT))),
    }


def on_gpu(base: Job) -> dict[str, Race]:
    """The same in bf16, with steps large enough to fill the device."""
    races = on_cpu(replace(base, bf16=True))
    sizes = {
        "sft": (128, _trl((16, GROUPED), (32, GROUPED))),
        "dpo": (64, _trl((8, CACHED, GROUPED))),
        "grpo": (8, _trl((32,), (32, CONTINUOUS))),
        "long": (8, _trl((16,))),
        "generate": (64, _transformers(64)),
        "ppo": (64, _trl((32,))),
    }
    return {
        name: Race(races[name].title, replace(races[name].job, rows=rows), peers)
        for name, (rows, peers) in sizes.items()
    }
