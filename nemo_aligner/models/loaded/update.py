"""Puts a run's result into the caller's loaded model and tokenizer, as if they had been trained in place."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from nemo_aligner.models.files import ModelFiles


def update_model(model: Any, exported: Path) -> bool:
    """Load the exported weights into `model`, on its own device and dtype. False if they are of another model class."""
    if ModelFiles(str(exported)).raw_config["architectures"][0] not in (kind.__name__ for kind in type(model).__mro__):
        return False
    trained = type(model).from_pretrained(exported)
    if (rows := len(trained.get_input_embeddings().weight)) != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows, mean_resizing=False)
    if _shapes(trained.state_dict()) != _shapes(model.state_dict()):
        return False
    model.load_state_dict(trained.state_dict())
    # The run adds a reward model's pad token and description, and a language model's stop tokens.
    added = {key: value for key, value in trained.config.to_dict().items() if not hasattr(model.config, key)}
    model.config.update(added)
    model.config.get_text_config().pad_token_id = getattr(trained.config.get_text_config(), "pad_token_id", None)
    if model.can_generate():
        model.generation_config.eos_token_id = trained.generation_config.eos_token_id
    model.name_or_path = model.config.name_or_path = str(exported.resolve())
    return True


def update_adapter(model: Any, exported: Path) -> bool:
    """Load the exported adapter into a `PeftModel`. False if the run trained tensors that it has no place for."""
    import peft

    name, trained = model.active_adapter, peft.load_peft_weights(str(exported), device="cpu")
    held = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    if _shapes(trained) != _shapes(held):
        return False
    peft.set_peft_model_state_dict(model, trained, adapter_name=name)
    return True


def update_tokenizer(tokenizer: Any, exported: Path) -> None:
    """Give `tokenizer` the added tokens, special tokens and chat template that the model was trained with."""
    trained = ModelFiles(str(exported)).tokenizer()
    known = tokenizer.added_tokens_decoder
    tokenizer.add_tokens([token for id_, token in sorted(trained.added_tokens_decoder.items()) if id_ not in known])
    for name in ("chat_template", "eos_token", "pad_token"):
        setattr(tokenizer, name, getattr(trained, name))


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in tensors.items()}
