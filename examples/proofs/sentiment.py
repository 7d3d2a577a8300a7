"""Controlled sentiment, as in the DPO paper: continue a review so that a classifier calls it positive.

The offline methods learn from the start model's own responses, ranked by that classifier. The online ones have it as
their reward.
"""

from functools import partial

from examples.proofs import measure
from examples.proofs.reviews import Review
from examples.proofs.trial import NO_END, START, Metrics, Row, Trial
from nemo_aligner import DPOTrainer, KTOTrainer, PPOTrainer, ReinforceTrainer, RewardModelTrainer

TOKENS = 16
PAIRS, CANDIDATES = 320, 4
RESPONSES = 2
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


def _online_keys(section: str, steps: int, **rollout: int) -> Row:
    keys = {"length_params": {"max_length": TOKENS}, "mask_unfinished": False, **rollout}
    return {"trainer.max_steps": steps, f"model.{section}": keys}


def _prompts(trial: Trial) -> list[Row]:
    return [{"prompt": review.prompt} for review in trial.reviews.train]


def ppo(trial: Trial) -> Metrics:
    keys = _online_keys("ppo", 50, num_rollout_samples=64)
    return _change(trial, trial.train("ppo", PPOTrainer, START, _prompts(trial), keys, reward=measure.JUDGE))


def reinforce(trial: Trial) -> Metrics:
    keys = _online_keys("reinforce", 24)
    model = trial.train("reinforce", ReinforceTrainer, START, _prompts(trial), keys, reward=measure.JUDGE)
    return _change(trial, model)


def reward_model(trial: Trial) -> Metrics:
    """Trains and measures on people's labels: a positive review's last words against a negative one's."""

    def pairs(reviews: list[Review]) -> list[Row]:
        good, bad = ([" ".join(x.words[-32:]) for x in reviews if x.positive == side] for side in (True, False))
        return [{"chosen": chosen, "rejected": rejected} for chosen, rejected in zip(good, bad, strict=False)]

    model = trial.train("rm", RewardModelTrainer, START, pairs(trial.reviews.train), NO_END)
    held_out = pairs(trial.reviews.held_out)
    chosen, rejected = (measure.rewards(model, [pair[side] for pair in held_out]) for side in ("chosen", "rejected"))
    right = [float(good > bad) for good, bad in zip(chosen, rejected, strict=True)]
    return {"Pairs ranked right, against chance": ([0.5] * len(right), right)}


RECIPES = {
    "dpo": partial(pairwise, name="dpo"),
    "ipo": partial(pairwise, name="ipo", preference_loss="ipo"),
    "rpo": partial(pairwise, name="rpo", preference_loss="rpo_bwd_kl"),
    "simpo": partial(pairwise, name="simpo", preference_loss="simpo", ref_policy_kl_penalty=2.0),
    "orpo": partial(pairwise, name="orpo", preference_loss="orpo"),
    "kto": kto,
    "ppo": ppo,
    "reinforce": reinforce,
    "rm": reward_model,
}
