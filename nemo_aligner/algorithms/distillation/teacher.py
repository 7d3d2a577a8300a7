"""What both forms of distillation share: the keys of `distill`, and the teacher."""

import copy
from collections.abc import Iterable
from typing import Any, cast

from pydantic import NonNegativeInt, PositiveInt, model_validator

from nemo_aligner.batch.outputs import Likeliest
from nemo_aligner.config.settings import Proportion
from nemo_aligner.console import log
from nemo_aligner.data.encode.encoder import Encoder
from nemo_aligner.data.settings import DataSettings
from nemo_aligner.engine.settings import ImplementationSettings, LayoutSettings
from nemo_aligner.losses.distillation import DistillationSettings
from nemo_aligner.models.opening import open_files
from nemo_aligner.models.source import ModelSource
from nemo_aligner.rollout.settings import GenerationSettings
from nemo_aligner.training.algorithm import Given
from nemo_aligner.training.offline import OfflineAlgorithm
from nemo_aligner.training.roles import Role
from nemo_aligner.training.settings import RunSettings, default_chat_tokens

OTHER_VOCABULARY = (
    "has another vocabulary than the student, so their token ids mean different things. Use a teacher with the "
    "student's tokenizer, any model.data.added_tokens included"
)
_LIVE_TOP_K = 100
# The keys that only one form reads. Those for the data's answers come with what to do instead under `on_policy`.
_FOR_RESPONSES = ("beta", "num_logged_samples", "offload_adam_states", *GenerationSettings.model_fields)
_FOR_ANSWERS = {
    "kd_loss": "set beta instead: 1 is the reverse KL, and 0 the forward KL",
    "logits_scale": "set sampling_params.temperature instead, which applies to both models",
    "target_logits_scale": "set sampling_params.temperature instead, which applies to both models",
    "sft_loss_weight": "leave it out, since the rows' answers are not used",
    "cross_tokenizer": "leave it out, and use a teacher with the student's tokenizer",
}


class DistillMethodSettings(GenerationSettings, DistillationSettings):
    on_policy: bool = False
    """Train on the student's own responses to the rows' prompts, and not on the rows' answers. Needs `--teacher`."""
    beta: Proportion = 1.0
    """With `on_policy`, the divergence, as in TRL: 1 is KL(student, teacher), 0 is KL(teacher, student), and a value
    between is the generalised Jensen-Shannon divergence.
    """
    num_logged_samples: NonNegativeInt = 4
    """With `on_policy`, the number of responses from each step and validation that are written to the logs."""
    offload_adam_states: bool = True
    """With `on_policy`, move AdamW's moments from the GPU to host memory during generation."""

    @model_validator(mode="after")
    def _suits_on_policy(self) -> "DistillMethodSettings":
        for key, advice in _FOR_ANSWERS.items():
            if self.on_policy and getattr(self, key) != DistillationSettings.model_fields[key].default:
                raise ValueError(f"{key} does not apply with on_policy=true; {advice}")
        return self

    def unused(self) -> Iterable[str]:
        return _FOR_ANSWERS if self.on_policy else _FOR_RESPONSES


class TeacherSettings(LayoutSettings, ImplementationSettings):
    restore_from_path: str | None = None
    """`--teacher`: the model that computes target logits for each batch. Unset: the rows must hold the teacher's
    logits, as written by `nemo-aligner topk`.
    """


class DistillDataSettings(DataSettings):
    top_k: PositiveInt | None = None
    """Number of the teacher's likeliest tokens to match at each position. Unset: all stored ones, or 100 if live."""


class DistillSettings(RunSettings):
    section = "knowledge_distillation"
    base_config = "gpt_knowledge_distillation"
    method_keys = DistillMethodSettings
    data_keys = DistillDataSettings
    aliases = ((r"(trainer|model)\.distill\.(.+)", r"\1.knowledge_distillation.\2"),)

    teacher: TeacherSettings = TeacherSettings()

    @property
    def top_k(self) -> int | None:
        return cast(DistillDataSettings, self.model.data).top_k


class TeacherAlgorithm(OfflineAlgorithm[DistillSettings]):
    """A method that may hold a frozen teacher beside the student."""

    schema = DistillSettings

    @classmethod
    def roles(cls, settings: DistillSettings, given: Given, policy: ModelSource, tokenizer: Any) -> list[Role]:
        roles, name = super().roles(settings, given, policy, tokenizer), settings.teacher.restore_from_path
        if name:
            teacher = ModelSource.language_model(open_files(name), settings.teacher.implementation)
            roles.append(Role("teacher", teacher, "frozen", section="teacher"))
        return roles

    def share_tokens_with(self, teacher: ModelSource, its_tokenizer: Any) -> None:
        """Prepare for a teacher that reads the student's ids: keep to its length limit, and borrow a chat template."""
        self.sequence_length, student = min(self.sequence_length, teacher.info.max_positions), self.encoder
        if its_tokenizer.chat_template and not student.tokenizer.chat_template:
            log.info("the student has no chat template, and takes the teacher's")
            tokenizer = copy.deepcopy(student.tokenizer)
            tokenizer.chat_template = its_tokenizer.chat_template
            data = self.settings.model.data
            self.encoder = Encoder(tokenizer, data, student.stop_ids, default_chat_tokens(self.settings))

    def likeliest_of(self, teacher: ModelSource) -> Likeliest:
        """The request for a live teacher's top k, among the ids that both models have."""
        shared = min(teacher.info.vocab_size, self.source.info.vocab_size)
        return Likeliest(min(self.settings.top_k or _LIVE_TOP_K, shared), shared)
