"""`generate`: samples a response to each row."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from pydantic import field_validator
from torch.nn import Module

from nemo_aligner.batch.chunks import chunks
from nemo_aligner.commands.language_model import LanguageModel, LanguageModelSettings, LanguageSettings
from nemo_aligner.commands.tool import Inputs, Overrides, Tool
from nemo_aligner.data.encode import nemo_chat
from nemo_aligner.data.encode.encoder import Context, Encoder
from nemo_aligner.data.encode.lengths import check_vocabulary
from nemo_aligner.data.encode.tokens import decode
from nemo_aligner.data.layouts import Layouts
from nemo_aligner.data.layouts.attributes import checked, format_label, parse_label, with_answer
from nemo_aligner.data.read.python_rows import PathLike
from nemo_aligner.data.records import NemoChat, Record, Row
from nemo_aligner.data.row_counts import report_notes
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rollout.episodes.classes import Factories
from nemo_aligner.rollout.episodes.player import Episode, Player, Prompt
from nemo_aligner.rollout.episodes.toolbox import GivenTools, Toolbox
from nemo_aligner.rollout.responder import Responder
from nemo_aligner.rollout.settings import EpisodeSettings
from nemo_aligner.runs.outputs import Line
from nemo_aligner.seeds import numbered_seeds


class SteeredSettings(EpisodeSettings):
    attributes: str | None = None
    """`--attributes`: the SteerLM label to condition on, such as `helpfulness:4,verbosity:0`. Unset: the row's own."""

    @field_validator("attributes", mode="before")
    @classmethod
    def _as_label(cls, value: Any) -> str | None:
        if value is None:
            return None
        return format_label(checked(value) if isinstance(value, dict) else parse_label(str(value)))


class GenerateModelSettings(LanguageModelSettings):
    seed: int = 1234
    """Random seed for sampling. Each row's seed is derived from it and the row's index."""
    inference: SteeredSettings = SteeredSettings()


class GenerateSettings(LanguageSettings):
    model: GenerateModelSettings = GenerateModelSettings()


def _lines(
    settings: GenerateSettings, rows: list[Row], world: World, given: GivenTools = GivenTools()
) -> Iterator[Line]:
    model, inference = LanguageModel(settings, world), settings.model.inference
    with closing(Toolbox(inference, "model.inference", given, model.encoder, world.group)) as toolbox:
        optional = {"prompt_is_optional": True} if toolbox.environment else {}
        layouts = Layouts(settings.model.data.model_copy(update=optional))
        prompts = [_prompt(row, layouts, model, toolbox, inference.attributes) for row in rows]
        report_notes([each.record for each in prompts])
        responder = Responder(model.engine, world, settings.model, inference, model.encoder, model.sequence_length)
        player, seeds = Player(responder, toolbox), numbered_seeds(settings.model.seed, "generate")
        for chunk in chunks(prompts):
            yield from player.begin(player.deal(chunk), seeds)().map(partial(_line, model.encoder)).gathered()


def _line(encoder: Encoder, episode: Episode) -> Line:
    record, played = episode.prompt.record, episode.trajectory
    prompt = record.prompt
    if isinstance(prompt, NemoChat):
        prompt = nemo_chat.prompt(prompt, encoder.formats.markers)
    line: Line = {"prompt": prompt, "response": played.text, "finished": played.finished}
    answer = played.messages or episode.prompt.context.begun + played.text
    if record.layout != "prompt_ids" and (messages := encoder.formats.messages(record, answer)):
        line["messages"] = messages
    if played.counts:
        line |= {"tools": record.tools, **asdict(played.counts), "reward": episode.environment_reward}
    return {**line, "token_ids": played.generated.tolist(), "logprobs": played.logprobs.tolist()}


def _prompt(row: Row, layouts: Layouts, model: LanguageModel, toolbox: Toolbox, label: str | None) -> Prompt:
    if "prompt_ids" in row.fields:
        ids = row.fields["prompt_ids"]
        if not isinstance(ids, list) or not all(type(id_) is int and 0 <= id_ < 2**31 for id_ in ids):
            raise row.error("'prompt_ids' must be a list of token ids")
        if toolbox:
            raise row.error("tools and environments need the prompt as text or messages, not as 'prompt_ids'")
        if label:
            raise row.error("--attributes cannot be written into 'prompt_ids'; give the prompt as text")
        record, context = Record(row, "prompt_ids", decode(model.encoder.tokenizer, ids)), Context(ids)
    else:
        record = with_answer(layouts.read(row), "", label) if label else layouts.read(row)
        context = model.encoder.prompt(toolbox.offered(record))
    if not 0 < len(context.ids) < model.sequence_length:
        limit = model.sequence_length - 1
        raise row.error(
            f"the prompt has {len(context.ids)} tokens, but must have 1 to {limit} (model.encoder_seq_length)"
        )
    check_vocabulary(record, context.ids, model.source.info.vocab_size)
    return Prompt(record, context)


GENERATE = Tool(GenerateSettings, _lines)


def generate(
    model: PathLike | Module,
    inputs: Inputs,
    *,
    devices: int | None = None,
    tools: Sequence[Callable[..., Any]] | None = None,
    environment_factory: Factories | None = None,
    overrides: Overrides = (),
) -> list[Line]:
    """Generate a response per input, and return the lines that `nemo-aligner generate` prints.

    `inputs` is a file, or a list of strings, token-id lists or rows. `tools` and `environment_factory` are a trainer's.
    """
    lines = partial(_lines, given=GivenTools.of(tools, environment_factory))
    return replace(GENERATE, lines=lines).call(model, inputs, devices, overrides)
