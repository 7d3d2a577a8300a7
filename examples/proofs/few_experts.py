"""CHORD's case: an answer format that the model never tries by itself, few expert rows, and many prompts with a reward.

The prompt "Anna put 7 cups in the shed. Where?" has the answer " [shed]". Every recipe makes the same number of
updates. An update has 64 sequences, except that SFT has only the 8 expert rows to train on.
"""

import random
from functools import partial
from itertools import compress
from statistics import fmean
from typing import Any

from torch import Tensor

from examples.proofs.trial import NO_END, START, Metrics, Row, Trial
from nemo_aligner import CHORDTrainer, GRPOTrainer, RejectionSamplingTrainer, SFTTrainer, Trainer

UPDATES, EXPERT_ROWS, TOKENS = 48, 8, 4
TRAINING_WORDS = {
    "Who?": "Anna Tom Lucy Paul Emma Jack Sara Mark Nina Carl",
    "How many?": "2 3 4 5 6 7 8 9 11 12",
    "What?": "cups books hats pens boxes keys coins shoes bags plates",
    "Where?": "shed car attic garden kitchen office barn cellar van hall",
}
HELD_OUT_WORDS = {
    "Who?": "Kate Omar Ruth Sam Eve Ben John Mary Alex Dan Jane Mike Lisa Joe Amy Max Tim Kim Rob Ann",
    "How many?": "10 13 14 15 16 17 18 19 20 21 22 24 25 30 32 36 40 45 50 60",
    "What?": "lamps maps ropes nails coats toys cards balls tools pins beds files rings bells bricks notes games caps",
    "Where?": "garage tent boat yard room truck house box bank park shop store field lab bus train school church",
}


def rows(count: int, held_out: bool, seed: int) -> list[Row]:
    """The four questions take turns. Held-out rows use only words that no training row has."""
    rng, questions = random.Random(seed), list(TRAINING_WORDS)
    words = [each.split() for each in (HELD_OUT_WORDS if held_out else TRAINING_WORDS).values()]
    made = []
    for index in range(count):
        facts, asked = list(map(rng.choice, words)), index % len(questions)
        prompt = "{} put {} {} in the {}. ".format(*facts) + questions[asked]
        made.append({"prompt": prompt, "completion": f" [{facts[asked]}]", "wanted": f" [{facts[asked]}]"})
    return made


def correct(completions: list[str], wanted: list[str], **columns: Any) -> list[float]:
    return [float(text.startswith(answer)) for text, answer in zip(completions, wanted, strict=True)]


def _change(trial: Trial, start: str, model: str) -> Metrics:
    held_out = rows(400, held_out=True, seed=0)
    wanted = [row["wanted"] for row in held_out]

    def right(model: str) -> list[float]:
        lines = trial.sample(model, [row["prompt"] for row in held_out], TOKENS)
        scores = correct([line["response"] for line in lines], wanted)
        # Rows with the same answer succeed or fail together, so each answer is one item.
        return [fmean(compress(scores, (each == answer for each in wanted))) for answer in sorted(set(wanted))]

    before = trial.once("start-answers", lambda: right(START)) if start == START else right(start)
    return {"Share right": (before, right(model))}


def _experts(trial: Trial) -> list[Row]:
    return rows(EXPERT_ROWS, held_out=False, seed=-trial.seed - 100)


def _sft(trial: Trial, updates: int) -> str:
    keys = {"trainer.max_steps": updates, "model.global_batch_size": EXPERT_ROWS} | NO_END
    return trial.train(f"sft-{updates}", SFTTrainer, START, _experts(trial), keys)


def sft(trial: Trial) -> Metrics:
    return _change(trial, START, _sft(trial, UPDATES))


def online(
    trial: Trial, name: str, trainer: type[Trainer], keys: Row, sft_updates: int = 0, **arguments: Any
) -> Metrics:
    start = _sft(trial, sft_updates) if sft_updates else START
    section = trainer.algorithm.schema.section
    rollout = {"num_rollout_samples": 8, "num_rollouts_per_prompt": 8, "length_params": {"max_length": TOKENS}}
    keys = {f"model.{section}": rollout | {"mask_unfinished": False} | keys}
    keys |= {"trainer.max_steps": UPDATES - sft_updates} | NO_END
    prompts = rows(8 * UPDATES, held_out=False, seed=trial.seed)
    return _change(trial, start, trial.train(name, trainer, start, prompts, keys, reward=correct, **arguments))


def chord(trial: Trial, name: str, keys: Row, **arguments: Any) -> Metrics:
    keys = {"num_rollout_samples": 7, "expert_batch_size": EXPERT_ROWS} | keys
    return online(trial, name, CHORDTrainer, keys, expert=_experts(trial), **arguments)


def phi_with_gradient(logprobs: Tensor) -> Tensor:
    """CHORD-φ's expert loss, but with the gradient flowing through the weight p(1 - p) too."""
    p = logprobs.exp()
    return -p * (1 - p) * logprobs


DECAYING_MU = {"enable_phi_function": False, "mu_peak": 0.9, "mu_valley": 0.05, "mu_decay_steps": UPDATES}
RECIPES = {
    "sft": sft,
    "grpo": partial(online, name="grpo", trainer=GRPOTrainer, keys={}),
    "sft-grpo": partial(online, name="sft-grpo", trainer=GRPOTrainer, keys={}, sft_updates=UPDATES // 2),
    "sft-rs": partial(online, name="sft-rs", trainer=RejectionSamplingTrainer, keys={}, sft_updates=UPDATES // 2),
    "chord-mu": partial(chord, name="chord-mu", keys=DECAYING_MU),
    "chord-phi": partial(chord, name="chord-phi", keys={}),
    "chord-phi-gradient": partial(chord, name="chord-phi-gradient", keys={}, expert_loss=phi_with_gradient),
}
