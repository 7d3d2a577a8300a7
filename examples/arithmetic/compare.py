"""Train SmolLM2-135M-Instruct to add, by each online method and by SFT, on 24 updates of 64 sequences each.

Usage, from the repository's root: compare.py OUT_FOLDER [RUN...].
"""

import sys
from pathlib import Path
from typing import Any

import task

import nemo_aligner
from nemo_aligner import Result

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 24
TRAIN, VAL = task.rows()
SAMPLING = {"length_params": {"max_length": 5}, "sampling_params": {"end_strings": ["\n"]}}


def fit(trainer: Any, name: str, section: str, keys: dict[str, Any], model: Any = MODEL, **arguments: Any) -> Result:
    common = {
        "trainer.max_steps": STEPS,
        f"trainer.{section}.val_check_interval": 6,
        "model.optim.lr": 1e-5,
        "~model.optim.sched": None,
        "model.data.add_eos": False,  # an answer ends with its line
        "exp_manager.create_checkpoint_callback": False,
    }
    return trainer(model, TRAIN, val=VAL, out=out / name, overrides=common | keys, **arguments).fit()


def sft(name: str, steps: int = STEPS) -> Result:
    metric = {"trainer.sft.inference_metrics.rewards._target_": f"{task.__file__}:Accuracy"}
    keys = {"trainer.max_steps": steps, "model.global_batch_size": 64, "model.inference": SAMPLING}
    return fit(nemo_aligner.SFTTrainer, name, "sft", keys | metric)


def online(trainer: Any, name: str, own: dict[str, Any] | None = None, steps: int = STEPS, **arguments: Any) -> Result:
    section = trainer.algorithm.schema.section
    rollouts = SAMPLING | {"num_rollout_samples": 8, "num_rollouts_per_prompt": 8, "mask_unfinished": False}
    keys = {"trainer.max_steps": steps, f"model.{section}": rollouts | (own or {})}
    return fit(trainer, name, section, keys, reward=task.correct, **arguments)


def chord(name: str, **own: Any) -> Result:
    """48 responses and 16 expert rows. The expert's rows are in another order than the prompts."""
    sizes = {"num_rollout_samples": 6, "expert_batch_size": 16}
    return online(nemo_aligner.CHORDTrainer, name, sizes | own, expert=TRAIN[::-1])


RUNS = {
    "grpo": lambda: online(nemo_aligner.GRPOTrainer, "grpo"),
    "sft": lambda: sft("sft"),
    "sft-grpo": lambda: online(
        nemo_aligner.GRPOTrainer, "sft-grpo", steps=STEPS // 2, model=sft("sft-first-half", STEPS // 2).model
    ),
    "chord-mu": lambda: chord("chord-mu", enable_phi_function=False, mu_peak=0.9, mu_valley=0.05, mu_decay_steps=STEPS),
    "chord-phi": lambda: chord("chord-phi"),
    "reinforce": lambda: online(nemo_aligner.ReinforceTrainer, "reinforce"),
    "rs": lambda: online(nemo_aligner.RejectionSamplingTrainer, "rs"),
}

if __name__ == "__main__":
    out = Path(sys.argv[1])
    for run in sys.argv[2:] or RUNS:
        RUNS[run]()
