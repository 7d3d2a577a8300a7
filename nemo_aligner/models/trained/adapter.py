"""A PEFT adapter as a model: its base, with the adapter merged in."""

from typing import Any

from nemo_aligner.data.settings import DataSettings
from nemo_aligner.errors import InputError
from nemo_aligner.models.added_tokens import add_tokens
from nemo_aligner.models.chat_template import tokenizer_with_template
from nemo_aligner.models.hub import HubFolder
from nemo_aligner.models.lora.adapters import with_saved_adapter
from nemo_aligner.models.lora.peft import BASE_FILE, adapter_config, adapter_tensors
from nemo_aligner.models.source import ModelSource
from nemo_aligner.models.trained.files import OpenBase, TrainedFiles, naming_a_base
from nemo_aligner.models.trained.notes import NOTES_KEY, ExportNotes
from nemo_aligner.models.trained.older import adapter_notes


class AdapterFiles(TrainedFiles):
    def __init__(self, name: str, open_base: OpenBase) -> None:
        adapter = HubFolder(name, "adapter")
        config, self._recorded = adapter_config(adapter), adapter.read_json(BASE_FILE)
        base, revision = config.get("base_model_name_or_path"), config.get("revision")
        self.base = open_base([f"{base}@{revision}" if revision else base] if base else [])
        self._take_head({key: tensor.shape for key, tensor in adapter_tensors(adapter).items()})
        self.name, self.folder, self.location = name, adapter.folder, adapter.location
        notes = self._recorded.get(NOTES_KEY) or (adapter_notes(adapter.folder) if self._recorded else {})
        self.notes = ExportNotes.read(notes, name)
        self._describe()

    def _with_tokens(self, base: ModelSource) -> tuple[ModelSource, Any]:
        folder = str(self.folder)
        tokenizer = tokenizer_with_template(self.base, None, folder)
        return add_tokens(base, tokenizer, DataSettings(), folder), tokenizer

    def _with_trained_weights(self, start: ModelSource) -> ModelSource:
        self._check_base(start, self._recorded.get("fingerprint"))
        try:
            return with_saved_adapter(start, str(self.folder))
        except InputError as error:
            raise InputError(f"{str(error).replace(' as --model', '')}. {naming_a_base(self.folder)}") from None
