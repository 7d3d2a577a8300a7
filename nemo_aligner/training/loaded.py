"""A trainer's loaded model: a folder stands for it during the run, and it holds the run's result afterwards."""

import os
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import transformers

from nemo_aligner.config.settings import leaves
from nemo_aligner.console import log
from nemo_aligner.errors import InputError
from nemo_aligner.models.loaded.save import SavedModel, check_model, is_peft, own_tokenizer, save_model, weights_digest
from nemo_aligner.models.loaded.update import update_adapter, update_model, update_tokenizer
from nemo_aligner.models.opening import open_files
from nemo_aligner.runs.folder import named_folder, newest_state
from nemo_aligner.runs.names import ADAPTER
from nemo_aligner.training.result import Result
from nemo_aligner.training.settings import RunSettings

MODEL_KEY, ADAPTER_KEY = "pretrained_checkpoint.restore_from_path", "model.peft.restore_from_path"
IN_MEMORY = "(in memory)"
"""A key's value until the model that it names is saved."""


class _Trained(NamedTuple):
    """The run whose result a model holds."""

    out: Path
    start: SavedModel
    weights: str
    tokenizers: tuple[object, object]
    """The tokenizer's size and chat template, before and after the run."""


_trained: WeakKeyDictionary[Any, _Trained] = WeakKeyDictionary()


def _tokenizer_of(model: Any) -> Any:
    """A trained `PeftModel` still names its base, whose tokenizer may not be the one that it was trained with."""
    last = _trained.get(model) if is_peft(model) else None
    return open_files(str(last.out)).tokenizer() if last else own_tokenizer(model)


def save_frozen(model: Any, argument: str, with_weights: bool = True, spare_tokenizer: Any = None) -> SavedModel:
    """Save a loaded model that is not trained, such as a teacher, with the tokenizer from where it was loaded."""
    if (tokenizer := _tokenizer_of(model) or spare_tokenizer) is None:
        raise InputError(f"there is no tokenizer where the {argument} was loaded from; save both, and pass the folder")
    return save_model(model, tokenizer, with_weights)


def as_named(model: Any, argument: str = "model") -> Any:
    """For a function that only reads a model: a name stays as it is, and a loaded model is saved and then named."""
    if isinstance(model, str | os.PathLike | None):
        return model
    check_model(model, argument)
    saved = save_frozen(model, argument)
    return f"{saved.adapter}@{saved.folder}" if saved.adapter else str(saved.folder)


def warn_of_another_start(settings: RunSettings) -> None:
    """After a refusal, explain why a script that did not change may have loaded another model than its run's."""
    state = newest_state(named_folder(settings.exp_manager, settings.section), None)
    before, now = (dict(leaves(x)) for x in (state.settings if state else {}, settings.model_dump(mode="json")))
    if state and any(before.get(key) != now[key] for key in (MODEL_KEY, ADAPTER_KEY)):
        log.warning(
            "the loaded model or tokenizer is not as it was when this run began. Load it again if another run has "
            "trained it. New embeddings, heads and adapters start at random, so call transformers.set_seed first"
        )


class LoadedPolicy:
    """The trainer's `model` and `tokenizer`, of which at least one is a loaded object."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        if not (tokenizer is None or isinstance(tokenizer, transformers.PreTrainedTokenizerBase)):
            raise InputError(f"tokenizer must be a loaded tokenizer, not {type(tokenizer).__name__}; use AutoTokenizer")
        if model is None:
            raise InputError("tokenizer needs the model as an argument too, and not as a key")
        self._model, self.tokenizer = os.fspath(model) if isinstance(model, os.PathLike) else model, tokenizer
        self._is_named = isinstance(self._model, str)
        if self._is_named:
            return
        check_model(model, "model")
        if not is_peft(model) and len({each.requires_grad for each in model.parameters()}) > 1:
            log.warning("the model's frozen parameters are trained too; to train only a part of it, use LoRA")

    def keys(self) -> dict[str, Any]:
        """The keys that the model sets. A `PeftModel` trains its own adapter and nothing else."""
        if not is_peft(self._model):
            return {MODEL_KEY: IN_MEMORY}
        return {
            MODEL_KEY: IN_MEMORY,
            ADAPTER_KEY: IN_MEMORY,
            "model.peft.lora_tuning.adapter_dropout": self._model.active_peft_config.lora_dropout,
            "model.peft.lora_tuning.train_new_tokens": False,
        }

    def save(self, out: Path | None, with_weights: bool) -> SavedModel:
        """Save the model. If it holds the result of the run in `out`, return that run's start instead, to resume it."""
        last = None if self._is_named else _trained.get(self._model)
        is_same_run = last and out and out.resolve() == last.out and self._outline() in last.tokenizers
        if last and is_same_run and last.weights == weights_digest(self._model.state_dict()):
            return last.start
        if (tokenizer := self.tokenizer or _tokenizer_of(self._model)) is None:
            raise InputError("there is no tokenizer where the model was loaded from; pass one as tokenizer=")
        return save_model(self._model, tokenizer, with_weights)

    def update(self, start: SavedModel, result: Result) -> None:
        """Give a loaded model the trained weights, and its tokenizer the tokens and template that go with them."""
        model, before = self._model, self._outline()
        if self._is_named:
            return
        if not result.model:
            log.warning("the run has not finished, so the loaded model keeps its earlier weights")
        elif update_adapter(model, result.out / ADAPTER) if is_peft(model) else update_model(model, result.model):
            if self.tokenizer is not None:
                update_tokenizer(self.tokenizer, result.model)
            weights = weights_digest(model.state_dict())
            _trained[model] = _Trained(result.out.resolve(), start, weights, (before, self._outline()))
            log.info("the loaded model now holds the trained weights")
        else:
            log.warning("the loaded model has no place for what was trained, and is unchanged; load %s", result.model)

    def _outline(self) -> object:
        return self.tokenizer and (len(self.tokenizer), self.tokenizer.chat_template)
