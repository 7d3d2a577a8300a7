"""Evaluates a reward model by its ranking accuracy on pairs, and a regression model by its error on labels too."""

from dataclasses import replace

import numpy as np
import torch

from nemo_aligner.batch.chunks import chunks
from nemo_aligner.batch.sample import Ints
from nemo_aligner.commands.evaluation.figures import ROLES, Evaluation, win
from nemo_aligner.commands.evaluation.intervals import SHARE, Observation
from nemo_aligner.commands.evaluation.regression import Labels
from nemo_aligner.commands.evaluation.rows import HeldOut, has_labels, prompt_of, report
from nemo_aligner.commands.evaluation.settings import EvalSettings
from nemo_aligner.data.encode.lengths import LengthRule
from nemo_aligner.data.layouts.ratings import pair_ratings
from nemo_aligner.data.records import Answer, Record
from nemo_aligner.data.row_counts import Unusable
from nemo_aligner.engine.checks import check_layout
from nemo_aligner.engine.create import compute_dtype
from nemo_aligner.errors import InputError
from nemo_aligner.losses.reward import merge
from nemo_aligner.models.lora.adapters import with_saved_adapter
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rewards.base import Response, Standardization, TokenReward
from nemo_aligner.rewards.model import ModelReward
from nemo_aligner.rewards.resolve import open_model
from nemo_aligner.runs.outputs import Line


class RewardComparison:
    """Compares a reward model with its base. Each uses its own tokenizer, as it does when serving as a reward."""

    def __init__(self, settings: EvalSettings, world: World, rows: HeldOut, result: Evaluation) -> None:
        self.settings, self.world, self.rows, self.result = settings, world, rows, result
        names, weights = filter(None, (result.model, result.base)), settings.reward.attribute_weights
        self.models = [open_model(name, settings.reward, Standardization(), weights) for name in names]
        if result.base_adapter:
            if not isinstance(base := self.models[-1], ModelReward):
                raise InputError(
                    f"an adapter cannot be put on {result.base}; merge them with PEFT, and give that as --base"
                )
            base.source = with_saved_adapter(base.source, result.base_adapter)
        model, limits = settings.model, [each.max_length for each in self.models]
        limit = min(filter(None, (model.encoder_seq_length, model.data.max_seq_length, *limits)))
        self._lengths = LengthRule(model.data, limit, max(each.vocab_size for each in self.models))
        for each in self.models:
            if isinstance(each, ModelReward):
                check_layout(model, each.source, world.group.size)
        labelled = list(filter(has_labels, rows.records))
        self._labels = Labels(labelled[0], self.models, settings.eval.missing_label) if labelled else None
        self.labelled, label_tally = rows.convert("labels", has_labels, self._with_labels)
        self._paired = replace(rows, records=list(pair_ratings(rows.records, keeps_ties=True)))
        self.pairs, pair_tally = self._paired.convert(
            "pairs", lambda record: not has_labels(record), lambda record: [self._sides(x, record) for x in self.models]
        )
        report([label_tally, pair_tally])

    def _encode(self, model: TokenReward, record: Record, answer: Answer | None) -> Ints:
        """Our reward models use the length rule of training; a classifier has its own."""
        if isinstance(model, ModelReward):
            return model.encoder.scored(record, answer, self._lengths)
        return model.encode(Response(record, answer))

    def _sides(self, model: TokenReward, record: Record) -> list[Ints]:
        sides = [self._encode(model, record, answer) for answer in (record.answer, record.rejected)]
        if np.array_equal(sides[0], sides[1]):
            raise Unusable(f"whose two sides are the same in their first {self._lengths.limit} tokens")
        return sides

    def _with_labels(self, record: Record) -> tuple[list[float | None], list[Ints]]:
        assert self._labels
        return self._labels.of(record), [self._encode(model, record, record.answer) for model in self.models]

    def run(self) -> None:
        """Score the rows and fill in the result. Collective."""
        for model in self.models:
            dtype = compute_dtype(self.settings.trainer.precision, self.world.device)
            model.start(self.world, self.settings.model, dtype)
        if self._labels and self.labelled:
            self._measure_labels(self._labels)
        if self.pairs:
            self._measure_pairs()

    def _measure_labels(self, labels: Labels) -> None:
        records, wanted = [self.rows.records[index] for index in self.labelled], [x for x, _ in self.labelled.values()]
        sides = [
            labels.predicted(model, _rate(model, [ids[number] for _, ids in self.labelled.values()]))
            for number, model in enumerate(self.models)
        ]
        labels.add_figures(self.result, list(map(prompt_of, records)), np.array(wanted, np.float64), sides)
        for row, record in enumerate(records):
            found = {role: {"attributes": side[row].tolist()} for role, side in zip(ROLES, sides, strict=False)}
            self.result.rows.append({"row": record.row.where, "labels": wanted[row], **found})

    def _measure_pairs(self) -> None:
        records, sides = [self._paired.records[index] for index in self.pairs], []
        lines: list[Line] = [{"row": record.row.where} for record in records]
        for number, (role, model) in enumerate(zip(ROLES, self.models, strict=False)):
            outputs = _rate(model, [side for row in self.pairs.values() for side in row[number]])
            pairs = merge(outputs, model.attribute_weights).view(-1, 2).tolist()
            sides.append([Observation(prompt_of(each), win(*pair)) for each, pair in zip(records, pairs, strict=True)])
            for line, (chosen, rejected) in zip(lines, pairs, strict=True):
                line[role] = {"reward": chosen, "rejected_reward": rejected}
        self.result.add("ranking_accuracy", sides, SHARE)
        self.result.rows += lines


def _rate(model: TokenReward, texts: list[Ints]) -> torch.Tensor:
    return torch.cat([model.rate(part) for part in chunks(texts)])
