"""`steerlm chat`, `regression` and `annotate`: turn ratings into training rows, or predict them with a model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nemo_aligner.batch.chunks import chunks
from nemo_aligner.commands.tool import InferenceSettings, Tool, ToolSettings
from nemo_aligner.console import log
from nemo_aligner.data.encode.nemo_chat import text_to_rate
from nemo_aligner.data.layouts import Layouts
from nemo_aligner.data.layouts.attributes import (
    ATTRIBUTES,
    VALUES,
    as_chat,
    chat_fields,
    format_label,
    label_values,
)
from nemo_aligner.data.records import NemoChat, Record, Row
from nemo_aligner.engine.checks import check_layout
from nemo_aligner.engine.create import compute_dtype
from nemo_aligner.errors import InputError
from nemo_aligner.models.info import CARD_KEY
from nemo_aligner.models.opening import open_files
from nemo_aligner.parallel.mesh import World
from nemo_aligner.remote.endpoint import Endpoint
from nemo_aligner.remote.settings import ClientSettings
from nemo_aligner.rewards.base import Response
from nemo_aligner.rewards.model import ModelReward
from nemo_aligner.rewards.remote import RemoteReward, is_url
from nemo_aligner.runs.outputs import Line

_MISSING = -100


class AnnotateSettings(InferenceSettings):
    remote: ClientSettings = ClientSettings()


class AttributeModel:
    """A reward model that rates SteerLM's attributes: a folder, a hub name, or a server that does not merge them."""

    def __init__(self, name: str, flag: str, settings: AnnotateSettings, world: World) -> None:
        self._settings, self._world = settings, world
        self._reward: ModelReward | RemoteReward
        wrong = InputError(
            f"{name} does not rate SteerLM's {len(ATTRIBUTES)} attributes. Train one that does with `nemo-aligner rm`, "
            "on the rows of `nemo-aligner steerlm regression`; if you serve it, leave merge_attributes off"
        )
        if is_url(name):
            self._reward = RemoteReward(Endpoint(name, "reward", flag, settings.remote))
            self._reward.meet(world)
            untrained = self._reward.info.get("untrained_attributes", ())
            attributes = self._reward.attributes([_as_response(Row({}, name), "a")]).shape[1]
        else:
            if CARD_KEY not in (files := open_files(name)).raw_config:
                raise wrong
            self._reward = ModelReward(files)
            check_layout(settings.model, self._reward.source, world.group.size)
            untrained, attributes = self._reward.card.untrained_attributes, self._reward.source.info.scalars
        if attributes != len(ATTRIBUTES):
            raise wrong
        self.names = [name for index, name in enumerate(ATTRIBUTES) if index not in untrained]

    def start(self) -> None:
        dtype = compute_dtype(self._settings.trainer.precision, self._world.device)
        self._reward.start(self._world, self._settings.model, dtype)

    def rate(self, turns: Sequence[tuple[Row, NemoChat, int]]) -> list[dict[str, float]]:
        """Predict each turn's ratings, clamped to the scale, for the attributes that the model was trained on."""
        texts = [_as_response(row, text_to_rate(chat, turn)) for row, chat, turn in turns]
        ratings = self._reward.attributes(texts).clamp(VALUES[0], VALUES[-1]).tolist() if texts else []
        return [{name: rating[ATTRIBUTES.index(name)] for name in self.names} for rating in ratings]


def _as_response(row: Row, text: str) -> Response:
    return Response(Record(row, "text", text, whole=True), None)


def _chats(settings: ToolSettings, rows: list[Row]) -> list[tuple[Row, NemoChat]]:
    layouts = Layouts(settings.model.data)
    return [(row, as_chat(layouts.read(row))) for row in rows]


def _labelled_turns(chat: NemoChat) -> list[int]:
    return [index for index, turn in enumerate(chat.turns) if turn.label is not None]


def _rated_chats(settings: ToolSettings, rows: list[Row]) -> list[tuple[Row, NemoChat]]:
    chats = _chats(settings, rows)
    rated = [(row, chat) for row, chat in chats if _labelled_turns(chat)]
    if not rated:
        raise InputError(
            f"no row of {settings.input_path} is rated. Give rows fields such as helpfulness and verbosity, or their "
            "turns a label, or label them with `nemo-aligner steerlm annotate`"
        )
    if len(rated) < len(chats):
        first = next(row for row, chat in chats if not _labelled_turns(chat))
        log.warning("dropped %d without a rating; the first is %s", len(chats) - len(rated), first.where)
    return rated


def _chat_lines(settings: ToolSettings, rows: list[Row], world: World) -> Iterator[Line]:
    lines = []
    for row, chat in _rated_chats(settings, rows):
        turns = (replace(turn, label=turn.label and format_label(label_values(row, turn.label))) for turn in chat.turns)
        lines.append(chat_fields(replace(chat, turns=tuple(turns))))
    return iter(lines)


def _regression_lines(settings: ToolSettings, rows: list[Row], world: World) -> Iterator[Line]:
    lines = []  # build all lines first, so that a bad label leaves no partial output
    for row, chat in _rated_chats(settings, rows):
        for turn in _labelled_turns(chat):
            values = label_values(row, str(chat.turns[turn].label), signed_quality=True)
            lines.append(
                {"text": text_to_rate(chat, turn), "label": [values.get(name, _MISSING) for name in ATTRIBUTES]}
            )
    return iter(lines)


def _annotated_lines(settings: AnnotateSettings, rows: list[Row], world: World) -> Iterator[Line]:
    chats = _chats(settings, rows)
    model = AttributeModel(settings.pretrained_checkpoint.required(), "--model", settings, world)
    model.start()
    for chunk in chunks(chats, 64):
        wanted = [
            _labelled_turns(chat) or [index for index, turn in enumerate(chat.turns) if turn.speaker != chat.mask]
            for _, chat in chunk
        ]
        ratings = iter(model.rate([(*each, turn) for each, turns in zip(chunk, wanted, strict=True) for turn in turns]))
        for (row, chat), indices in zip(chunk, wanted, strict=True):
            turns = list(chat.turns)
            for index in indices:
                # ties round to even
                label = format_label({name: round(value) for name, value in next(ratings).items()})
                turns[index] = replace(turns[index], label=label)
            own_fields = row.fields if "mask" in row.fields else {}
            yield {**own_fields, **chat_fields(replace(chat, turns=tuple(turns)))}


def _not_yet_annotated(settings: InferenceSettings, rows: list[Row], written: list[Row]) -> list[Row]:
    def dialogue(chat: NemoChat) -> tuple[object, ...]:
        return chat.system, *((turn.speaker, turn.text) for turn in chat.turns)

    done, remaining = Counter(dialogue(chat) for _, chat in _chats(settings, written)), []
    for row, chat in _chats(settings, rows):
        done[dialogue(chat)] -= 1
        if done[dialogue(chat)] < 0:
            remaining.append(row)
    log.info("%d of %d dialogues are in %s already", len(rows) - len(remaining), len(rows), settings.output_path)
    return remaining


CHAT = Tool(ToolSettings, _chat_lines)
REGRESSION = Tool(ToolSettings, _regression_lines)
ANNOTATE = Tool(AnnotateSettings, _annotated_lines, _not_yet_annotated)
