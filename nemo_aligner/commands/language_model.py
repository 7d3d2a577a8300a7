"""A language model for inference, as `generate`, `eval` and `topk` use it."""

from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field

from nemo_aligner.commands.tool import InferenceModelSettings, InferenceSettings
from nemo_aligner.config.settings import CommandSettings
from nemo_aligner.data.encode.answers import Answers
from nemo_aligner.data.encode.encoder import Encoder
from nemo_aligner.data.encode.lengths import LengthRule
from nemo_aligner.engine.base import Engine
from nemo_aligner.engine.checks import check_layout
from nemo_aligner.engine.create import compute_dtype, create_engine
from nemo_aligner.engine.settings import ImplementationSettings
from nemo_aligner.models.added_tokens import add_tokens
from nemo_aligner.models.chat_template import tokenizer_with_template
from nemo_aligner.models.lora.adapters import with_saved_adapter
from nemo_aligner.models.opening import open_files
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.mesh import World
from nemo_aligner.training.settings import LaunchSettings, StartModel, default_chat_tokens, report_length_cap


class LanguageModelSettings(InferenceModelSettings, ImplementationSettings):
    encoder_seq_length: Annotated[int, Field(ge=2)] = 4096
    """Maximum number of tokens in a prompt plus its response. It is lowered to the model's own limit if needed."""


class RunsLanguageModel(CommandSettings):
    pretrained_checkpoint: StartModel = StartModel()
    trainer: LaunchSettings = LaunchSettings()
    model: LanguageModelSettings = LanguageModelSettings()


class LanguageSettings(RunsLanguageModel, InferenceSettings):
    model: LanguageModelSettings = LanguageModelSettings()


class LanguageModel:
    """A frozen model with its encoder. No weights load until `engine` is used, so rows can be checked first."""

    def __init__(
        self,
        settings: RunsLanguageModel,
        world: World,
        name: str | None = None,
        adapter: str | None = None,
        quantization: Literal["nf4"] | None = None,
    ) -> None:
        self.settings, self.world, model = settings, world, settings.model
        files = open_files(name or settings.pretrained_checkpoint.required())
        source = ModelSource.language_model(files, model.implementation, model.encoder_seq_length).with_quantization(
            quantization
        )
        check_layout(model, source, world.group.size)
        tokenizer = tokenizer_with_template(files, model.data.chat_template, adapter)
        self.source = with_saved_adapter(add_tokens(source, tokenizer, model.data, adapter), adapter)
        self.encoder = Encoder(tokenizer, model.data, files.stop_ids(), default_chat_tokens(settings))
        limits = (model.encoder_seq_length, model.data.max_seq_length, self.source.info.max_positions)
        self.sequence_length = min(limit for limit in limits if limit)
        self.answers = Answers(self.encoder, LengthRule(model.data, self.sequence_length, self.source.info.vocab_size))

    @cached_property
    def engine(self) -> Engine:
        report_length_cap(self.settings, self.source)
        dtype = compute_dtype(self.settings.trainer.precision, self.world.device)
        return create_engine(self.source, self.settings.model, self.world, dtype)
