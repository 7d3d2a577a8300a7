"""Measures a regression reward model's outputs against the rows' labels."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from nemo_aligner.commands.evaluation.correlation import correlation
from nemo_aligner.commands.evaluation.figures import Evaluation
from nemo_aligner.commands.evaluation.intervals import NOT_NEGATIVE, Observation
from nemo_aligner.data.layouts.attributes import ATTRIBUTES
from nemo_aligner.data.layouts.pairs import numbers
from nemo_aligner.data.layouts.ratings import is_rated, rated_attributes, ratings
from nemo_aligner.data.records import Record
from nemo_aligner.data.row_counts import Unusable
from nemo_aligner.errors import InputError
from nemo_aligner.losses.reward import merge
from nemo_aligner.rewards.base import TokenReward
from nemo_aligner.rewards.model import ModelReward


class Labels:
    """What the rows say that a model should output. They are read as `rm` reads them, with the first as the pattern."""

    def __init__(self, first: Record, models: Sequence[TokenReward], missing: float) -> None:
        self._missing, outputs = missing, len(models[0].attribute_weights)
        self._rated = (ATTRIBUTES if outputs == len(ATTRIBUTES) else rated_attributes(first)) if is_rated(first) else ()
        self.names = list(self._rated) or list(map(str, range(len(numbers(first.row, "label")))))
        for model in models:
            if len(self.names) not in (1, count := len(model.attribute_weights)):
                raise InputError(
                    f"{first.row.where}: the row has {len(self.names)} labels, but {model.name} has {count} output(s). "
                    "Give one for each, or one for the reward that they add up to, as in "
                    "'model.data.columns={label:helpfulness}'"
                )
        own = models[0]
        self._untrained = own.card.untrained_attributes if isinstance(own, ModelReward) and len(self.names) > 1 else []

    def of(self, record: Record) -> list[float | None]:
        labels = ratings(record, self._rated) if self._rated else numbers(record.row, "label")
        if len(labels) != len(self.names):
            raise record.row.error(f"'label' has {len(labels)} value(s), but the first row's has {len(self.names)}")
        present = [None if x == self._missing or index in self._untrained else x for index, x in enumerate(labels)]
        if all(label is None for label in present):
            raise Unusable("with no label for an output that the model has learnt")
        return present

    def predicted(self, model: TokenReward, outputs: Tensor) -> np.ndarray:
        """The values to compare with the labels, `[rows, labels]`. A single label is for the merged reward."""
        is_merged = len(self.names) < outputs.shape[1]
        return (merge(outputs, model.attribute_weights)[:, None] if is_merged else outputs).to(torch.float64).numpy()

    def add_figures(
        self, result: Evaluation, prompts: Sequence[Hashable], labels: np.ndarray, sides: Sequence[np.ndarray]
    ) -> None:
        """`labels` and each side are `[rows, labels]`. A missing label is NaN."""
        columns = {"": slice(None)} if len(self.names) > 1 else {}
        columns |= {f"/{x}" if len(self.names) > 1 else "": slice(at, at + 1) for at, x in enumerate(self.names)}
        for suffix, column in columns.items():
            counts = (~np.isnan(labels[:, column])).sum(1)
            rows = counts.nonzero()[0]
            wanted, found = labels[rows, column], [side[rows, column] for side in sides]
            own = [prompts[row] for row in rows]
            for name, size in (("mse", np.square), ("mae", np.abs)):
                totals = [np.nansum(size(each - wanted), axis=1) for each in found]
                errors = [list(map(Observation, own, each, counts[rows])) for each in totals]
                result.add(name + suffix, errors, NOT_NEGATIVE)
            for name in ("pearson", "spearman") if wanted.shape[1] == 1 and own else ():
                if figure := correlation(own, wanted[:, 0], [each[:, 0] for each in found], name == "spearman"):
                    result.figures[name + suffix] = figure
                elif name == "pearson":
                    result.notes.append(f"There is no {name + suffix}, since the labels or the outputs are all equal.")
