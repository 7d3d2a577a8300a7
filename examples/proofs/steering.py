"""SteerLM, with a film's `quality` as the attribute: a short sentence is 4 if its review is positive, and else 0."""

import re
from functools import partial
from statistics import fmean

from examples.proofs import measure
from examples.proofs.trial import START, Metrics, Row, Trial
from nemo_aligner import RewardModelTrainer, SFTTrainer, SteerLM2Trainer

PROMPT, LABELS = "Review the film.", (0, 4)
LONGEST_WORDS, TOKENS, SAMPLES = 10, 16, 200


def _ratings(trial: Trial) -> list[Row]:
    """Many sentences carry no opinion, so only those in which the judge hears their review's label are kept."""

    def select() -> list[Row]:
        sentences = [
            (text, review.positive)
            for review in trial.reviews.train
            for text in re.split(r"(?<=[a-z]{2}[.!]) (?=[A-Z])", " ".join(review.words))
            if 2 <= len(text.split()) <= LONGEST_WORDS
        ]
        heard = measure.positive([text for text, _ in sentences])
        return [
            {"prompt": PROMPT, "response": text, "quality": LABELS[positive]}
            for (text, positive), score in zip(sentences, heard, strict=True)
            if abs(score - positive) < 0.01
        ]

    return trial.once("ratings", select)


def _labelled(trial: Trial) -> list[Row]:
    return trial.command("labelled", ["steerlm", "chat"], _ratings(trial))


def _conditioned(trial: Trial) -> str:
    return trial.train("steerlm", SFTTrainer, START, _labelled(trial), {"trainer.max_epochs": 3})


def _unconditioned(trial: Trial) -> str:
    """The same training without labels. The conditioned model has never seen a turn without one, so it is no base."""
    rows = [row | {"type": None} for row in _labelled(trial)]
    return trial.train("unconditioned", SFTTrainer, START, rows, {"trainer.max_epochs": 3})


def _as_asked(trial: Trial, name: str, model: str) -> list[float]:
    """For each random seed, the share of the two labels under which the judge hears what was asked for.

    A response that repeats a training sentence counts as wrong.
    """

    def right(label: int) -> list[bool]:
        lines = trial.sample(model, [{"prompt": PROMPT}] * SAMPLES, TOKENS, attributes=f"quality:{label}")
        texts, known = [line["response"].strip() for line in lines], {row["response"] for row in _ratings(trial)}
        heard = [LABELS[score > 0.5] for score in measure.positive(texts)]
        return [each == label and text not in known for each, text in zip(heard, texts, strict=True)]

    return trial.once(f"{name}-as-asked", lambda: list(map(fmean, zip(*map(right, LABELS), strict=True))))


def steerlm(trial: Trial) -> Metrics:
    return {"Share as asked": (_as_asked(trial, "start", START), _as_asked(trial, "steerlm", _conditioned(trial)))}


def steerlm2(trial: Trial, name: str, with_base: bool) -> Metrics:
    """The attribute model needs its three epochs: for the first two, it may predict little more than the mean."""
    start, base = _conditioned(trial), _unconditioned(trial)
    rated = trial.command("rated", ["steerlm", "regression"], _ratings(trial))
    attributes = trial.train("attributes", RewardModelTrainer, base, rated, {"trainer.max_epochs": 3})
    words = ["steerlm", "sample", "--model", start, "--reward", attributes, *["--base", base] * with_base]
    words += [f"model.seed={trial.seed}", "steerlm2.num_responses=4"]
    words += [f"model.inference.length_params.max_length={TOKENS}"]
    prompts = [{"prompt": PROMPT, "response": "", "quality": label} for label in LABELS] * 96
    candidates = trial.command(f"{name}-candidates", words, prompts)
    model = trial.train(name, SteerLM2Trainer, start, candidates, {"trainer.max_epochs": 2})
    return {"Share as asked": (_as_asked(trial, "steerlm", start), _as_asked(trial, name, model))}


RECIPES = {
    "steerlm": steerlm,
    "steerlm2": partial(steerlm2, name="steerlm2", with_base=True),
    "steerlm2-no-base": partial(steerlm2, name="steerlm2-no-base", with_base=False),
}
