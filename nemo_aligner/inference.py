"""Using a trained model: generating responses, and scoring them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from nemo_aligner.batch.sample import ints
from nemo_aligner.config.load import load_settings
from nemo_aligner.config.overrides import Override, as_overrides, literal
from nemo_aligner.config.settings import Settings
from nemo_aligner.console import speak
from nemo_aligner.data import nemo_chat
from nemo_aligner.data.dataset import check_vocabulary
from nemo_aligner.data.encoder import Context, Encoder
from nemo_aligner.data.files import Row, given_rows, read_rows
from nemo_aligner.data.layouts import Layouts
from nemo_aligner.data.records import NemoChat, Record
from nemo_aligner.data.settings import DataSettings
from nemo_aligner.data.tokens import decode
from nemo_aligner.engine.create import compute_dtype, create_engine
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.errors import InputError
from nemo_aligner.losses.reward import merge
from nemo_aligner.models.hub import ModelFiles
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.launch import launch, world_size
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rewards.base import ClassifierSettings, MergeSettings, Response, Reward, Standardization
from nemo_aligner.rewards.model import ModelReward
from nemo_aligner.rewards.resolve import open_reward
from nemo_aligner.rollout.base import Request
from nemo_aligner.rollout.decoding import StopRule
from nemo_aligner.rollout.local import LocalSampler
from nemo_aligner.rollout.settings import GenerationSettings
from nemo_aligner.seeds import derive_seed
from nemo_aligner.training.settings import LaunchSettings, StartModel
from nemo_aligner.training.trainer import PathLike

Line = dict[str, Any]
Inputs = PathLike | Iterable[str | Sequence[int] | Mapping[str, Any]]
Overrides = Mapping[str, Any] | Sequence[str | Override]

# Rows between two writes of results.
_CHUNK = 1024


class InferenceModelSettings(LayoutSettings):
    data: DataSettings = DataSettings()


class InferenceSettings(Settings):
    pretrained_checkpoint: StartModel = StartModel()
    trainer: LaunchSettings = LaunchSettings()
    model: InferenceModelSettings = InferenceModelSettings()


class GenerateModelSettings(InferenceModelSettings):
    encoder_seq_length: int = 4096
    """Most tokens in a prompt and its response. The model's own limit caps it."""
    seed: int = 1234
    """With a row's number, decides its response."""
    inference: GenerationSettings = GenerationSettings()


class GenerateSettings(InferenceSettings):
    model: GenerateModelSettings = GenerateModelSettings()


class ScoreModelSettings(InferenceModelSettings):
    regression: MergeSettings = MergeSettings()
    reward_standardization: Standardization = Standardization()


class ScoreSettings(InferenceSettings):
    model: ScoreModelSettings = ScoreModelSettings()
    reward: ClassifierSettings = ClassifierSettings()


def _generate_lines(settings: GenerateSettings, rows: list[Row], world: World) -> Iterator[Line]:
    model, layouts = settings.model, Layouts(settings.model.data)
    files = ModelFiles(str(settings.pretrained_checkpoint.restore_from_path))
    source = ModelSource.language_model(files)
    model.check(source.spec, world.group.size)
    encoder = Encoder(files.tokenizer(), model.data, files.stop_ids())
    length = min(model.encoder_seq_length, source.spec.max_positions)

    prompts, requests = [], []
    for index, row in enumerate(rows):
        record, context = _prompt(row, layouts, encoder)
        ids, context = context.ids, context.also_ending_on(model.inference.sampling_params.end_strings)
        if not 0 < len(ids) < length:
            raise row.error(
                f"the prompt has {len(ids)} tokens, but must have 1 to {length - 1} (model.encoder_seq_length)"
            )
        check_vocabulary(record, ids, source.spec.vocab_size)
        room = min(model.inference.max_new_tokens(length), length - len(ids))
        prompts.append((record, context))
        requests.append(Request(ints(ids), derive_seed(model.seed, "generate", index), room, context.end_strings))

    engine = create_engine(source, model, world, compute_dtype(settings.trainer.precision, world.device))
    stop = StopRule(encoder.tokenizer, encoder.stop_ids, model.inference.length_params.min_length)
    sampler = LocalSampler(engine, world, model, model.inference, stop)
    sampler.sync()
    for first in range(0, len(rows), _CHUNK):
        completions = sampler.generate(requests[first : first + _CHUNK])
        for (record, context), done in zip(prompts[first : first + _CHUNK], completions, strict=True):
            ids, prompt = done.tokens.tolist(), record.prompt
            if isinstance(prompt, NemoChat):
                prompt = nemo_chat.prompt(prompt, model.data.chat_prompt_tokens)
            text = encoder.response(context, ids)
            line = {"prompt": prompt, "response": text, "finished": done.finished}
            if record.layout != "prompt_ids" and (messages := encoder.dialogue(record, text)):
                line["messages"] = messages
            yield {**line, "token_ids": ids, "logprobs": done.logprobs.tolist()}


def _prompt(row: Row, layouts: Layouts, encoder: Encoder) -> tuple[Record, Context]:
    if "prompt_ids" not in row.fields:
        record = layouts.read(row)
        return record, encoder.prompt(record)
    ids = row.fields["prompt_ids"]
    if not isinstance(ids, list) or not all(type(id_) is int and 0 <= id_ < 2**31 for id_ in ids):
        raise row.error("'prompt_ids' must be a list of token ids")
    return Record(row, "prompt_ids", decode(encoder.tokenizer, ids)), Context(ids)


def _score_lines(settings: ScoreSettings, rows: list[Row], world: World) -> Iterator[Line]:
    model, layouts = settings.model, Layouts(settings.model.data)
    records = [layouts.read(row) for row in rows]
    name = settings.pretrained_checkpoint.restore_from_path
    reward = open_reward(name, settings.reward, model.reward_standardization, model.regression.attribute_weights)
    if isinstance(reward, ModelReward):
        model.check(reward.source.spec, world.group.size)
    reward.start(world, model, compute_dtype(settings.trainer.precision, world.device))
    for first in range(0, len(records), _CHUNK):
        chunk = records[first : first + _CHUNK]
        pairs = [Response(record, record.rejected) for record in chunk if record.rejected is not None]
        lines = _scores(
            reward, [Response(record, record.answer) for record in chunk] + pairs, model.reward_standardization
        )
        rejected = iter(lines[len(chunk) :])
        for record, line in zip(chunk, lines, strict=False):
            yield line if record.rejected is None else {**line, "rejected_reward": next(rejected)["reward"]}


def _scores(reward: Reward, responses: list[Response], standardization: Standardization) -> list[Line]:
    mean, std = standardization.mean_and_std()
    if isinstance(reward, ModelReward) and len(reward.attribute_weights) > 1:
        attributes = reward.attributes(responses)
        merged = zip(merge(attributes, reward.attribute_weights).tolist(), attributes.tolist(), strict=True)
        return [{"reward": (score - mean) / std, "attributes": each} for score, each in merged]
    return [{"reward": (score - mean) / std} for score in reward.submit(responses)()]


COMMANDS: dict[str, tuple[type[InferenceSettings], Callable[..., Iterator[Line]]]] = {
    "generate": (GenerateSettings, _generate_lines),
    "score": (ScoreSettings, _score_lines),
}


def run(
    command: str, rows: Iterable[Row], overrides: Sequence[Override], emit: Callable[[Line], None] | None = None
) -> list[Line]:
    """Returns a line per row or, with `emit`, passes each to it on the first rank as it is ready."""
    speak(os.environ.get("RANK", "0") == "0")
    schema, lines = COMMANDS[command]
    settings = load_settings(schema, None, overrides)
    if not settings.pretrained_checkpoint.restore_from_path:
        raise InputError("no model was given; pass --model with a folder or a hub name")
    size = world_size(settings.trainer.devices, settings.trainer.num_nodes)
    return launch(partial(_drain, partial(lines, settings, list(rows)), emit), size)


def _drain(lines: Callable[[World], Iterator[Line]], emit: Callable[[Line], None] | None, world: World) -> list[Line]:
    if emit is None:
        return list(lines(world))
    for line in lines(world):
        if world.group.is_first:
            emit(line)
    return []


def _call(command: str, model: PathLike, inputs: Inputs, devices: int | None, overrides: Overrides) -> list[Line]:
    def as_row(item: Any) -> Any:
        return {"prompt": item} if isinstance(item, str) else {"prompt_ids": item} if isinstance(item, list) else item

    rows = (
        read_rows(os.fspath(inputs))
        if isinstance(inputs, str | os.PathLike)
        else given_rows(map(as_row, inputs), "input")
    )
    short_forms = [literal("pretrained_checkpoint.restore_from_path", model), literal("trainer.devices", devices)]
    return run(command, rows, [*short_forms, *as_overrides(overrides)])


def generate(model: PathLike, inputs: Inputs, *, devices: int | None = None, overrides: Overrides = ()) -> list[Line]:
    """What `nemo-aligner generate` prints. `inputs` is a file, or a list of strings, token-id lists or rows."""
    return _call("generate", model, inputs, devices, overrides)


def score(model: PathLike, inputs: Inputs, *, devices: int | None = None, overrides: Overrides = ()) -> list[Line]:
    """What `nemo-aligner score` prints. `inputs` is a file, or a list of strings or rows."""
    return _call("score", model, inputs, devices, overrides)
