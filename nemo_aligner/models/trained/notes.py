"""What a run's export changes in its start model's config and tokenizer. Checkpoints and adapters keep a copy."""

from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ValidationError

from nemo_aligner.data.encode.formats import SAVED_MARKERS
from nemo_aligner.data.settings import ChatTokens
from nemo_aligner.errors import InputError
from nemo_aligner.models.files import ModelFiles
from nemo_aligner.models.info import CARD_KEY
from nemo_aligner.models.source import ModelSource

NOTES_KEY = "export_notes"
"""Where a checkpoint's state.json and an adapter's base_model.json hold the notes."""


class ExportNotes(BaseModel, frozen=True, defer_build=True):
    stop_ids: list[int] = []
    config: dict[str, Any] = {}
    """More entries for config.json, such as a reward model's card."""
    chat_template: str | dict[str, str] | None = None
    markers: ChatTokens | None = None
    trained_tokens: list[int] = []
    """The ids whose rows LoRA trains in both the embedding and the head."""
    quantized_from: Literal["float32", "bfloat16"] | None = None
    """After QLoRA: the precision in which the base's weights were rounded to 4 bits."""

    @classmethod
    def of(
        cls, source: ModelSource, tokenizer: Any, stop_ids: list[int], config: dict[str, Any], dtype: torch.dtype
    ) -> "ExportNotes":
        """The notes for a model that is trained in `dtype`, and exported with this tokenizer and these entries."""
        spec = source.spec
        precision: Any = str(dtype).removeprefix("torch.")
        return cls(
            stop_ids=stop_ids,
            config=config,
            chat_template=tokenizer.chat_template,
            markers=tokenizer.init_kwargs.get(SAVED_MARKERS),
            trained_tokens=sorted(set.intersection(*(set(spec.trained_tokens.get(x, ())) for x in spec.tables()))),
            quantized_from=precision if spec.quantization else None,
        )

    @classmethod
    def read(cls, saved: Any, name: str) -> "ExportNotes":
        try:
            return cls.model_validate(saved)
        except ValidationError as error:
            raise InputError(f"the {NOTES_KEY} of {name} are damaged ({error.errors()[0]['msg']})") from None

    def corrected_by(self, export: Path) -> "ExportNotes":
        """For files from before there were notes: take what the run's exported model says, if there is one."""
        if not (export / "config.json").exists():
            return self
        tokenizer = (files := ModelFiles(str(export))).tokenizer()
        config = {key: files.raw_config.get(key) for key in (CARD_KEY, "pad_token_id") if CARD_KEY in files.raw_config}
        chat = {"chat_template": tokenizer.chat_template, "markers": tokenizer.init_kwargs.get(SAVED_MARKERS)}
        return self.read(dict(self) | chat | {"stop_ids": files.stop_ids(), "config": config}, str(export))
