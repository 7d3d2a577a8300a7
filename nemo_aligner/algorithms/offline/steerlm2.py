"""SteerLM 2.0: train an attribute-conditioned model to weigh sampled answers as an attribute model does."""

from dataclasses import dataclass
from statistics import fmean

import torch

from nemo_aligner.batch.sample import Sample
from nemo_aligner.data.layouts.attributes import RESPONSE_SCORES, as_chat, with_answer
from nemo_aligner.data.layouts.nemo import responses
from nemo_aligner.data.layouts.pairs import numbers
from nemo_aligner.data.records import Record
from nemo_aligner.data.row_counts import Unusable
from nemo_aligner.engine.learning_rate import DefaultRates
from nemo_aligner.losses.language import WeightedLikelihoodLoss, WeightedSample
from nemo_aligner.parallel.mesh import World
from nemo_aligner.training.algorithm import Given
from nemo_aligner.training.offline import Batch, Items, OfflineAlgorithm, flatten
from nemo_aligner.training.settings import RunSettings


class SteerLM2Settings(RunSettings):
    section = "steerlm2"
    base_config = "gpt_steerlm2"
    rates = DefaultRates(3e-5, 5e-6, 5e-5)
    aliases = (
        (r"trainer\.sft\.(.+)", r"trainer.steerlm2.\1"),
        (r"model\.steerlm2\.((?:forward_)?micro_batch_size)", r"model.\1"),
    )
    idle_keys = (r"model\.inference\..+|trainer\.sft\.inference_metrics(\..+)?",)


@dataclass(frozen=True, eq=False, kw_only=True)
class Candidate(Sample):
    """One sampled answer y to a prompt x with the desired attributes a."""

    target: float
    """The answer's unnormalised target log-probability: log P(a|x,y) + log P(y|x)."""
    proposal: float
    """The answer's log-probability under the model that sampled it: log Q(y|a,x)."""


class SteerLM2(OfflineAlgorithm[SteerLM2Settings]):
    """Weights each answer's likelihood by its importance weight under the target, minus that under the policy."""

    schema = SteerLM2Settings
    rows_are_independent = False

    def __init__(self, settings: SteerLM2Settings, world: World, given: Given) -> None:
        super().__init__(settings, world, given)
        self.loss = WeightedLikelihoodLoss()
        self.datasets = self.prepare_data(self._candidates, list[Candidate])

    def _candidates(self, record: Record) -> list[Candidate]:
        candidates = []
        for text, row in responses(record.row):
            rating, prior, proposal = (numbers(row, key)[0] for key in RESPONSE_SCORES)
            answered = with_answer(record, text, as_chat(record).turns[-1].label)
            (sample,) = self.answers.rated(answered, None)
            candidates.append(sample.extended(Candidate, target=rating + prior, proposal=proposal))
        if len({each.tokens.tobytes() for each in candidates}) < 2:
            raise Unusable("without two different responses to weigh")
        return candidates

    def batch(self, items: Items) -> Batch:
        with self.timed("logprobs"):
            sums = self.policy.logprobs(flatten(items))
        logprobs = torch.tensor(sums, dtype=torch.float64).split(list(map(len, items)))
        samples, distances = [], []
        for candidates, current in zip(items, logprobs, strict=True):
            target, proposal = current.new_tensor([(each.target, each.proposal) for each in candidates]).T
            wanted, baseline = (target - proposal).softmax(0), (current - proposal).softmax(0)
            weights = (wanted - baseline) / fmean(len(each.sources) for each in candidates) / len(items)
            samples += [c.extended(WeightedSample, weight=w) for c, w in zip(candidates, weights.tolist(), strict=True)]
            distances.append(((wanted + 1e-8) * ((wanted + 1e-8) / (baseline + 1e-8)).log()).sum().item())
        return Batch(samples, self.loss, {"distance": fmean(distances)})
