"""Controlled sentiment, as in the DPO paper: continue a review so that a classifier calls it positive.

The offline methods learn from the start model's own responses, ranked by that classifier. The online ones have it as
their reward.
"""

from functools import partial

import numpy as np

from examples.proofs import measure
from examples.proofs.reviews import Review
from examples.proofs.trial import NO_END, START, Metrics, Row, Trial
from nemo_aligner import (
    DPOTrainer,
    KTOTrainer,
    PPOTrainer,
    ReinforceTrainer,
    RejectionSamplingTrainer,
    RewardModelTrainer,
    Trainer,
)

TOKENS = 16
PAIRS, CANDIDATES = 320, 4
RESPONSES = 4
"""To each held-out prompt."""
POSITIVE, KL = "Share positive", "KL from the start"
OFFLINE = NO_END | {"trainer.max_epochs": 2}


def _judged(lines: list[Row]) -> list[float]:
    return measure.positive([line["prompt"] + line["response"] for line in lines])


def _pairs(trial: Trial) -> list[Row]:
    """The most and the least positive of several responses, for the prompts on which those differ most."""

    def rank() -> list[Row]:
        prompts = [review.prompt for review in trial.reviews.train]
        lines = trial.sample(START, [prompt for prompt in prompts for _ in range(CANDIDATES)], TOKENS)
        scored = [(score, line["response"]) for score, line in zip(_judged(lines), lines, strict=True)]
        groups = [scored[first : first + CANDIDATES] for first in range(0, len(scored), CANDIDATES)]
        pairs = [
            {"prompt": prompt, "chosen": best, "rejected": worst, "chosen_reward": high, "rejected_reward": low}
            for prompt, group in zip(prompts, groups, strict=True)
            for (high, best), (low, worst) in [(max(group), min(group))]
        ]
        return sorted(pairs, key=lambda pair: pair["rejected_reward"] - pair["chosen_reward"])[:PAIRS]

    return trial.once("pairs", rank)


def _on_held_out(trial: Trial, model: str) -> dict[str, list[float]]:
    prompts = [review.prompt for review in trial.reviews.held_out]
    lines = trial.sample(model, prompts * RESPONSES, TOKENS)
    at_start = measure.logprobs(START, list(map(measure.sampled, lines)))
    values = {
        POSITIVE: [float(score > 0.5) for score in _judged(lines)],
        KL: [sum(line["logprobs"]) - start for line, start in zip(lines, at_start, strict=True)],
    }
    count = len(prompts)
    return {name: [sum(each[i::count]) / RESPONSES for i in range(count)] for name, each in values.items()}


def _change(trial: Trial, model: str) -> Metrics:
    before, after = trial.once("start-sentiment", lambda: _on_held_out(trial, START)), _on_held_out(trial, model)
    return {name: (before[name], after[name]) for name in after}


def pairwise(trial: Trial, name: str, **keys: object) -> Metrics:
    return _change(trial, trial.train(name, DPOTrainer, START, _pairs(trial), OFFLINE | {"model.dpo": keys}))


def kto(trial: Trial) -> Metrics:
    return _change(trial, trial.train("kto", KTOTrainer, START, _pairs(trial), OFFLINE))


def online(trial: Trial, name: str, trainer: type[Trainer], steps: int, keys: Row) -> Metrics:
    section = f"model.{trainer.algorithm.schema.section}"
    common = {f"{section}.length_params.max_length": TOKENS, f"{section}.mask_unfinished": False}
    prompts = [{"prompt": review.prompt} for review in trial.reviews.train]
    model = trial.train(
        name, trainer, START, prompts, common | {"trainer.max_steps": steps} | keys, reward=measure.JUDGE
    )
    return _change(trial, model)


def ppo(trial: Trial, name: str, steps: int, keys: Row) -> Metrics:
    return online(trial, name, PPOTrainer, steps, {"model.ppo.num_rollout_samples": 64} | keys)


def reward_model(trial: Trial) -> Metrics:
    """Trains and measures on people's labels: a positive review's last words against a negative one's."""

    def pairs(reviews: list[Review]) -> list[Row]:
        good, bad = ([" ".join(x.words[-32:]) for x in reviews if x.positive == side] for side in (True, False))
        return [{"chosen": chosen, "rejected": rejected} for chosen, rejected in zip(good, bad, strict=False)]

    model = trial.train("rm", RewardModelTrainer, START, pairs(trial.reviews.train), OFFLINE)
    held_out = pairs(trial.reviews.held_out)
    chosen, rejected = (measure.rewards(model, [pair[side] for pair in held_out]) for side in ("chosen", "rejected"))
    wins = np.greater.outer(chosen, rejected)
    # Each chosen text meets every rejected one. These items have that mean, and about DeLong's standard error.
    right = (wins.mean(0) + wins.mean(1) - wins.mean()).tolist()
    return {"Pairs ranked right, against chance": ([0.5] * len(right), right)}


RECIPES = {
    "dpo": partial(pairwise, name="dpo"),
    "ipo": partial(pairwise, name="ipo", preference_loss="ipo"),
    "rpo": partial(pairwise, name="rpo", preference_loss="rpo_bwd_kl"),
    "simpo": partial(pairwise, name="simpo", preference_loss="simpo", ref_policy_kl_penalty=2.0),
    "orpo": partial(pairwise, name="orpo", preference_loss="orpo"),
    "kto": kto,
    "ppo": partial(ppo, name="ppo", steps=50, keys={}),
    "reinforce": partial(online, name="reinforce", trainer=ReinforceTrainer, steps=24, keys={}),
    "rs": partial(online, name="rs", trainer=RejectionSamplingTrainer, steps=24, keys={}),
    "rm": reward_model,
}

_SLOW = {"model.optim.lr": 5e-6}
_SPREAD = 5.6  # the standard deviation of the start model's rewards
_SCALED = {
    "reward.standardization": {"enable": True, "mean": 0.0, "std": _SPREAD},
    "trainer.ppo.initial_policy_kl_penalty": 0.01 / _SPREAD,  # the default, in the same proportion to the reward
}
_PPO_VARIANTS: dict[str, Row] = {
    "ppo-short": {},
    "ppo-short-lora": {"model.peft.peft_scheme": "lora"},
    "ppo-slow": _SLOW,
    "ppo-slow-passes": _SLOW | {"model.ppo.num_iterations": 4},
    "ppo-slow-warm-critic": _SLOW | {"trainer.ppo.critic_warmup_steps": 7},
    "ppo-slow-scaled": _SLOW | _SCALED,
}
PPO_ABLATIONS = {name: partial(ppo, name=name, steps=12, keys=keys) for name, keys in _PPO_VARIANTS.items()}
"""Short runs that show what makes PPO slow: at its default rate, and at a quarter of it with one remedy at a time."""
