"""Supervised fine-tuning."""

from typing import Literal

import numpy as np

from nemo_aligner.batch.sample import Sample, ints
from nemo_aligner.data.dataset import Unusable
from nemo_aligner.data.records import Record, as_messages
from nemo_aligner.losses.language import NextTokenLoss
from nemo_aligner.parallel.mesh import World
from nemo_aligner.training.algorithm import Given, OfflineAlgorithm
from nemo_aligner.training.settings import LoopSettings, ModelSettings, RunSettings, TrainerSettings
from nemo_aligner.training.trainer import Trainer


class SFTTrainerSettings(TrainerSettings):
    sft: LoopSettings = LoopSettings()


class SFTModelSettings(ModelSettings):
    loss_mean: Literal["token", "sequence"] = "token"
    """`sequence` averages each answer first, as NeMo-Aligner does at micro-batch size 1."""


class SFTSettings(RunSettings):
    section = "sft"
    base_config = "gpt_sft"

    trainer: SFTTrainerSettings = SFTTrainerSettings()
    model: SFTModelSettings = SFTModelSettings()


class SFT(OfflineAlgorithm[SFTSettings]):
    schema = SFTSettings

    def __init__(self, settings: SFTSettings, world: World, given: Given) -> None:
        super().__init__(settings, world, given)
        self.loss = NextTokenLoss(per_sequence=settings.model.loss_mean == "sequence")
        self._lengths = self.length_rule()
        self.datasets = self.splits.prepare(self._samples)

    def _samples(self, record: Record) -> list[Sample]:
        if record.answer is None and not record.whole:
            raise record.row.error(f"SFT needs an answer, but the row has only the fields {list(record.row.fields)}")
        if record.answer is not None and not any(m["content"].strip() for m in as_messages(record.answer, "assistant")):
            raise Unusable("with an empty answer")
        ids, trained = self.encoder.supervised(record, record.answer)
        if not any(trained[1:]):
            raise Unusable("with no answer to train on")
        tokens = self._lengths.fit(record, ids)
        sources = np.flatnonzero(trained[1 : len(tokens)])
        if not len(sources):
            raise Unusable("whose answer was truncated away (raise model.encoder_seq_length)")
        return [Sample(tokens=tokens, sources=ints(sources))]


class SFTTrainer(Trainer):
    algorithm = SFT
