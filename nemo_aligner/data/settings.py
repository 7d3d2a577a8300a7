"""Where the data is, and how its text becomes tokens."""

from datetime import date
from typing import Any, Literal

from pydantic import PositiveInt, field_validator

from nemo_aligner.config.settings import Settings


class ChatTokens(Settings):
    system_turn_start: str = "\x00"
    """Opens the header of NeMo's chat template. Recipes often use `<extra_id_0>`."""
    turn_start: str = "\x11"
    """Opens a turn, and so ends an answer. Recipes often use `<extra_id_1>`."""
    label_start: str = "\x12"
    """Opens a turn's label. Recipes often use `<extra_id_2>`."""
    end_of_turn: str = "\n"
    """Follows a turn's text."""
    end_of_name: str = "\n"
    """Follows a speaker's name."""


class TextSettings(Settings):
    """What a reward model must remember, to see text later as it did in training."""

    apply_chat_template: bool | Literal["auto"] = "auto"
    """`auto` templates message lists and instruction rows, and leaves `prompt`, `text` and `input` strings raw."""
    add_bos: bool | None = None
    """Start raw text with the start token. Unset: if the tokenizer does so itself. It is never doubled."""
    add_eos: bool = True
    """End a raw answer with the end token, in SFT."""
    append_eod: bool = False
    """End raw text with the end token before a reward model scores it."""
    template_date: date = date(2024, 7, 26)
    """The date in Llama 3's chat templates. It is fixed, so that a run resumed tomorrow sees the same tokens."""
    chat_prompt_tokens: ChatTokens = ChatTokens()


class DataSettings(TextSettings):
    data_prefix: dict[str, list[str]] = {}  # noqa: RUF012
    """Files by split: `train` (`--train`), `validation` (`--val`) and further sets named `validation*`."""
    prompt_template: str = "{input} {output}"
    """Joins the fields of NeMo's SFT rows. The label's placeholder comes last."""
    label_key: str = "output"
    """The field of those rows that is trained."""
    max_seq_length: PositiveInt | None = None
    """The smaller of this and `model.encoder_seq_length` applies."""
    min_seq_length: PositiveInt = 1
    """Shorter rows are dropped and counted."""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """What happens to a row that is too long. `truncate` cuts a sequence's end, or a prompt's start."""
    shuffle: bool = True
    """Reshuffle each epoch. False keeps the file's order."""
    drop_last: bool = False
    """Leave out an epoch's last, smaller batch."""
    validation_drop_last: bool = False
    """The same in validation."""
    validation_batch_size: PositiveInt | None = None
    """What `limit_val_batches` and `validation_drop_last` count in. Unset: the training batch size."""

    @field_validator("data_prefix", mode="before")
    @classmethod
    def _files_by_split(cls, value: Any) -> Any:
        splits = value if isinstance(value, dict) else {"train": value}
        files = {name: [paths] if isinstance(paths, str) else paths for name, paths in splits.items() if paths}
        for name, paths in files.items():
            if name not in ("train", "test") and not name.startswith("validation"):
                raise ValueError(f"'{name}' is not a split; use train, validation or a name that starts with it")
            if isinstance(paths, list) and any(isinstance(path, int | float) for path in paths):
                raise ValueError("weighted blends are not supported yet; list the files alone")
        return files
