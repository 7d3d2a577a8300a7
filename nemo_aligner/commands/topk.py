"""`topk`: stores a teacher's top-k logits at each position, as rows for `distill`."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from nemo_aligner.batch.outputs import Likeliest, Needs
from nemo_aligner.batch.sample import continued
from nemo_aligner.commands.language_model import LanguageModel, LanguageSettings
from nemo_aligner.commands.tool import Tool
from nemo_aligner.config.legacy import NOT_TRAINED, ROW_KEYS
from nemo_aligner.data.encode.alignment import places, teacher_vocabulary_id
from nemo_aligner.data.encode.formats import Formats
from nemo_aligner.data.layouts import Layouts
from nemo_aligner.data.records import NemoChat, Record, Row
from nemo_aligner.data.row_counts import usable
from nemo_aligner.disk.atomic import is_stream
from nemo_aligner.errors import InputError
from nemo_aligner.models.fingerprint import fingerprint
from nemo_aligner.parallel.mesh import World
from nemo_aligner.runs.outputs import Line, write_lines


class TopKSettings(LanguageSettings):
    base_config = "compute_topk_logits"
    aliases = (
        (r"data\.data\.file_path", "input_path"),
        (rf"data\.data\.({ROW_KEYS})", r"model.data.\1"),
        (r"data\.(chat_prompt_tokens\.\w+)", r"model.data.\1"),
        (r"batch_size|model\.global_batch_size", "rows_per_write"),
        (r"forward_micro_batch_size", "model.forward_micro_batch_size"),
    )
    idle_keys = (NOT_TRAINED, r"data\.(chat|num_workers|sample|dataloader_type|data\.(\w+_batch_size|drop_last))")

    top_k: Annotated[int, Field(ge=2)] = 100
    """Number of the teacher's likeliest tokens to store at each position."""
    start_from_idx: NonNegativeInt = 0
    """Index of the first row to use, counted from 0."""
    end_at_idx: NonNegativeInt | None = None
    """Index of the last row to use, inclusive. Unset: the file's last row."""
    rows_per_write: PositiveInt = 64
    """Number of sequences whose logits are held in memory at once."""


def _format_fields(formats: Formats, record: Record) -> Line:
    """Fields that identify the record's chat format, which a student trained on its ids must also use."""
    if isinstance(record.prompt, NemoChat):
        return {"chat_prompt_tokens": formats.markers.model_dump()}
    return {} if formats.of(record).is_raw else {"chat_template_hash": formats.template_hash}


def _lines(settings: TopKSettings, rows: list[Row], world: World) -> Iterator[Line]:
    teacher, layouts = LanguageModel(settings, world), Layouts(settings.model.data)
    tokenizer = teacher.encoder.tokenizer
    known = min(len(tokenizer), teacher.source.info.vocab_size)  # a student may pad its embedding differently
    if settings.top_k > known:
        raise InputError(f"top_k={settings.top_k} exceeds the model's {known} tokens")
    indices = {row.where: index for index, row in enumerate(rows)}
    wanted = rows[settings.start_from_idx : None if settings.end_at_idx is None else settings.end_at_idx + 1]
    if not wanted:
        raise InputError(f"start_from_idx and end_at_idx select none of the {len(rows)} rows, which count from 0")
    kept = usable("input", str(settings.input_path), list(map(layouts.read, wanted)), teacher.answers.supervised)
    needs, vocabulary = Needs(candidates=Likeliest(settings.top_k, known)), teacher_vocabulary_id(tokenizer)
    made_from = [fingerprint(teacher.source.files, world.group), settings.top_k, [row.fields for row in rows]]
    job = hashlib.sha256(json.dumps(made_from, default=str).encode()).hexdigest()[:8]
    sequences = (
        (record, *each) for record, samples in kept for each in zip(samples, places(tokenizer, samples), strict=True)
    )
    while chunk := list(islice(sequences, settings.rows_per_write)):
        outputs = teacher.engine.forward([continued(each.tokens[:1], each.tokens[1:]) for _, each, _ in chunk], needs)
        columns = (outputs.split(outputs.tensors[name]) for name in ("candidate_ids", "candidate_logprobs"))
        for (record, each, own_places), ids, logprobs in zip(chunk, *columns, strict=True):
            logprobs = logprobs.double()
            line = {
                "tokens": each.tokens[:-1].tolist(),
                "labels": each.tokens[1:].tolist(),
                "loss_mask": np.isin(np.arange(len(ids)), each.sources).astype(int).tolist(),
                "topk_logits": (logprobs - logprobs[:, :1]).round(decimals=6).tolist(),
                "topk_token_ids": ids.tolist(),
                "log_sum_exp_logits": (-logprobs[:, 0]).round(decimals=6).tolist(),
                "index": indices.get(record.row.where),
                "vocabulary": vocabulary,
                "job": job,
                **_format_fields(teacher.encoder.formats, record),
            }
            # `source` and `places` let a student with another tokenizer encode the row itself.
            yield line if record.tokenized else {**line, "source": record.row.fields, "places": own_places}


def _write(settings: TopKSettings, path: Path, lines: Iterator[Line]) -> None:
    """Write the lines. A job that covers a range of the rows keeps what earlier jobs wrote for the others."""
    first, last = settings.start_from_idx, math.inf if settings.end_at_idx is None else settings.end_at_idx
    if not ((first > 0 or last < math.inf) and path.is_file()) or is_stream(path):
        write_lines(path, lines)
        return
    opening = next(lines)

    def earlier(is_kept: Callable[[int], bool]) -> Iterator[Line]:
        with path.open("rb") as file:
            for line in map(_parsed, file):
                if line.get("job") != opening["job"]:
                    raise InputError(f"{path} holds lines of another teacher, input or top_k; name another output")
                if is_kept(line["index"]):
                    yield line

    write_lines(path, chain(earlier(lambda at: at < first), [opening], lines, earlier(lambda at: at > last)))


def _parsed(text: bytes) -> Line:
    with suppress(ValueError, TypeError):
        return {**json.loads(text)}
    return {}


TOPK = Tool(TopKSettings, _lines, write=_write)
