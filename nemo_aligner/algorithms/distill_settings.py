"""Distillation's keys."""

from pydantic import PositiveInt

from nemo_aligner.data.settings import DataSettings
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.losses.distillation import DistillationSettings
from nemo_aligner.training.settings import LoopSettings, ModelSettings, RunSettings, TrainerSettings


class TeacherSettings(LayoutSettings):
    restore_from_path: str | None = None
    """`--teacher`: a model that scores each batch. Unset: the rows hold its logits, from `nemo-aligner topk`."""


class DistillDataSettings(DataSettings):
    top_k: PositiveInt | None = None
    """The teacher's likeliest tokens to match. Unset: all that are stored, or 100 of a live teacher's."""


class DistillModelSettings(ModelSettings):
    knowledge_distillation: DistillationSettings = DistillationSettings()
    data: DistillDataSettings = DistillDataSettings()


class DistillTrainerSettings(TrainerSettings):
    knowledge_distillation: LoopSettings = LoopSettings()


class DistillSettings(RunSettings):
    section = "knowledge_distillation"
    base_config = "gpt_knowledge_distillation"
    aliases = ((r"(trainer|model)\.distill\.(.+)", r"\1.knowledge_distillation.\2"),)

    trainer: DistillTrainerSettings = DistillTrainerSettings()
    model: DistillModelSettings = DistillModelSettings()
    teacher: TeacherSettings = TeacherSettings()
