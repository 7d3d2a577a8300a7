"""The methods that imitate: SPIN follows people's reviews, and distillation follows GPT-2."""

from examples.proofs import measure
from examples.proofs.reviews import Review
from examples.proofs.trial import NO_END, START, Metrics, Row, Trial
from nemo_aligner import DistillationTrainer, SPINTrainer

TEACHER = "openai-community/gpt2"
ROWS, WORDS, TOKENS = 256, 10, 12
LENGTH = {"length_params": {"max_length": TOKENS}}


def _rows(reviews: list[Review]) -> list[Row]:
    return [{"prompt": review.prompt, "completion": review.continuation(WORDS)} for review in reviews[:ROWS]]


def _real(trial: Trial) -> list[measure.Answer]:
    return [measure.written(row["prompt"], row["completion"]) for row in _rows(trial.reviews.held_out)]


def _own(trial: Trial, model: str) -> list[measure.Answer]:
    lines = trial.sample(model, [review.prompt for review in trial.reviews.held_out], TOKENS)
    return list(map(measure.sampled, lines))


def spin(trial: Trial) -> Metrics:
    model = trial.train("spin", SPINTrainer, START, _rows(trial.reviews.train), NO_END | {"model.spin": LENGTH})
    real, own = _real(trial), _own(trial, START)
    of_real = [measure.logprobs(each, real) for each in (START, model)]
    of_own = [measure.logprobs(each, own) for each in (START, model)]
    lead = [[a - b for a, b in zip(x, y, strict=True)] for x, y in zip(of_real, of_own, strict=True)]
    return {
        "Log-prob of real text": (of_real[0], of_real[1]),
        "Its lead over the start model's samples": (lead[0], lead[1]),
    }


def distill(trial: Trial) -> Metrics:
    model = trial.train("distill", DistillationTrainer, START, _rows(trial.reviews.train), NO_END, teacher=TEACHER)
    before, after = (measure.kl_per_token(TEACHER, each, _real(trial)) for each in (START, model))
    return {"KL(teacher, student) on real text": (before, after)}


def distill_on_policy(trial: Trial) -> Metrics:
    keys = {"model.knowledge_distillation": {"on_policy": True, **LENGTH}}
    prompts = [{"prompt": row["prompt"]} for row in _rows(trial.reviews.train)]
    model = trial.train("distill-on-policy", DistillationTrainer, START, prompts, keys, teacher=TEACHER)
    before, after = (measure.kl_per_token(each, TEACHER, _own(trial, each)) for each in (START, model))
    return {"KL(student, teacher) on its own text": (before, after)}


RECIPES = {"spin": spin, "distill": distill, "distill-on-policy": distill_on_policy}
