"""Works out the `ExportNotes` of a checkpoint or an adapter that was saved without them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_aligner.console import log
from nemo_aligner.data.encode.encoder import Encoder
from nemo_aligner.data.encode.formats import ChatFormat
from nemo_aligner.data.records import Record, Row, as_messages
from nemo_aligner.data.settings import TextSettings
from nemo_aligner.errors import InputError
from nemo_aligner.models.info import CARD_KEY
from nemo_aligner.models.trained.notes import ExportNotes


def possible_formats(encoder: Encoder) -> Iterator[ChatFormat]:
    """The formats that a run's rows may have had, the likeliest first: messages, with tools, NeMo's chat, raw text."""
    for tools in (None, [{"type": "function"}]):
        with suppress(InputError):
            yield encoder.formats.of(Record(Row({}, ""), "messages", as_messages("a", "user"), tools=tools))
    with suppress(InputError):
        yield encoder.formats.nemo
    yield ChatFormat()


def checkpoint_notes(state: Mapping[str, Any], encoder: Encoder, scalars: int, export: Path) -> ExportNotes:
    chat_format = next(possible_formats(encoder))
    tokenizer, stop_ids = encoder.formats.exported(chat_format)
    model, config = state["settings"]["model"], {}
    if scalars:
        weights = model["regression"]["attribute_weights"]
        if scalars > 1 and not weights and not export.exists():
            log.warning("this checkpoint does not say how its outputs make one reward, so they count equally")
        config[CARD_KEY] = {
            "encoding_version": state.get("encoding_version", 1),
            "regression": "train/acc" not in state["metrics"],
            "use_avg_pool": model["use_avg_pool"],
            "attribute_weights": weights or [1 / scalars] * scalars,
            "text": {key: value for key, value in model["data"].items() if key in TextSettings.model_fields},
        }
    notes = ExportNotes(
        stop_ids=stop_ids,
        config=config,
        chat_template=tokenizer.chat_template,
        markers=chat_format.nemo_tokens,
        quantized_from=_quantized_from(state),
    )
    return notes.corrected_by(export)


def adapter_notes(folder: Path) -> ExportNotes:
    """An exported adapter's notes, read from its run's `run.json` and `model/` if it is still in the run's folder."""
    run, precision = folder.resolve().parent, None
    with suppress(OSError, ValueError, LookupError, TypeError):
        precision = _quantized_from(json.loads((run / "run.json").read_bytes())["exported"])
    notes = ExportNotes(quantized_from=precision)
    return notes.corrected_by(run / "model") if folder.resolve().name == "adapter" else notes


def _quantized_from(state: Mapping[str, Any]) -> Any:
    return state["precision"] if state["settings"]["model"].get("quantization") else None
