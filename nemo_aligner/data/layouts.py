"""Recognising a row's layout by its fields."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from nemo_aligner.data.files import Row
from nemo_aligner.data.records import Answer, Messages, NemoChat, Record, Turn, as_messages
from nemo_aligner.data.settings import DataSettings
from nemo_aligner.errors import InputError

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "observation")
_SHAREGPT_ROLES = {"system": "system", "human": "user", "gpt": "assistant"}
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def _string(row: Row, value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise row.error(f"{what} must be text, but it is {'missing or null' if value is None else repr(value)[:60]}")
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError:
        raise row.error(f"{what} holds half of a surrogate pair, which is not text; repair or remove it") from None


def _field(row: Row, key: str, default: str | None = None) -> str:
    value = row.fields.get(key)
    return _string(row, default if value is None else value, f"'{key}'")


def _objects(row: Row, key: str) -> list[Mapping[str, Any]]:
    value = row.fields[key]
    items = [value] if isinstance(value, Mapping) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, Mapping) for item in items):
        raise row.error(f"'{key}' must be a list of objects, one per turn")
    return list(items)


def _messages(row: Row, key: str) -> Messages:
    messages = []
    for number, item in enumerate(_objects(row, key), 1):
        role = _string(row, item.get("role"), f"the role of message {number} in '{key}'").strip().lower()
        if role not in _ROLES:
            raise row.error(f"message {number} in '{key}' has the role '{role}'; use system, user or assistant")
        if item.get("tool_calls"):
            raise row.error(f"message {number} in '{key}' has tool calls, which are not supported yet")
        content = _string(row, item.get("content"), f"the content of message {number} in '{key}'")
        messages.append({"role": role, "content": content})
    return messages


def _text_or_messages(row: Row, key: str) -> Answer:
    return _messages(row, key) if isinstance(row.fields.get(key), list | tuple | Mapping) else _field(row, key)


def _dialogue(row: Row, layout: str, messages: Messages) -> Record:
    if messages and messages[-1]["role"] == "assistant":
        return Record(row, layout, messages[:-1], messages[-1:], whole=True)
    return Record(row, layout, messages, whole=True)


def _conversations(row: Row) -> Record:
    turns = tuple(
        Turn(
            _string(row, turn.get("from"), f"'from' of turn {number}"),
            _string(row, turn.get("value"), f"'value' of turn {number}"),
            None if turn.get("label") is None else _string(row, turn["label"], f"'label' of turn {number}"),
        )
        for number, turn in enumerate(_objects(row, "conversations"), 1)
    )
    system = _field(row, "system", "")
    if row.fields.get("mask") is None and all(turn.speaker in _SHAREGPT_ROLES for turn in turns):
        messages = [{"role": _SHAREGPT_ROLES[turn.speaker], "content": turn.text} for turn in turns]
        return _dialogue(row, "ShareGPT", as_messages(system or None, "system") + messages)
    chat = NemoChat(system, _field(row, "mask", "User"), _field(row, "type", "") or None, turns)
    if chat.type not in (None, "VALUE_TO_TEXT", "TEXT_TO_VALUE"):
        raise row.error(f"'type' is '{chat.type}'; use VALUE_TO_TEXT or TEXT_TO_VALUE, or leave it out")
    if all(turn.speaker != chat.mask for turn in turns):
        raise row.error(f"no turn is from '{chat.mask}'; set 'mask' to the speaker whose turns are not trained")
    return Record(row, "NeMo chat", chat, whole=True)


def _pair(row: Row, chosen_key: str, rejected_key: str) -> Record:
    chosen, rejected = _text_or_messages(row, chosen_key), _text_or_messages(row, rejected_key)
    prompt: Answer = "" if row.fields.get("prompt") is None else _text_or_messages(row, "prompt")
    if isinstance(chosen, list) and isinstance(rejected, list) and len(chosen) > 1 and chosen[0] == rejected[0]:
        # Both sides repeat the dialogue, so their common turns are the prompt.
        common = min(len(chosen), len(rejected)) - 1
        common = next((index for index in range(common) if chosen[index] != rejected[index]), common)
        prompt, chosen, rejected = chosen[:common], chosen[common:], rejected[common:]
    return Record(row, f"{chosen_key}/{rejected_key}", prompt, chosen, rejected, instruction=isinstance(chosen, list))


def _completion(row: Row, key: str) -> Record:
    answer = _text_or_messages(row, key)
    return Record(row, f"prompt/{key}", _text_or_messages(row, "prompt"), answer, instruction=isinstance(answer, list))


def _instruction(row: Row, layout: str, request: str, context: str, answer: str) -> Record:
    prompt = "\n\n".join(text for text in (_field(row, request), _field(row, context, "")) if text.strip())
    return Record(row, layout, prompt, _field(row, answer) if answer in row.fields else None, instruction=True)


# The fields that identify a layout, and its reader. The first match wins.
_LAYOUTS: list[tuple[set[str], Callable[[Row], Record]]] = [
    ({"chosen_response", "rejected_response"}, lambda row: _pair(row, "chosen_response", "rejected_response")),
    ({"chosen", "rejected"}, lambda row: _pair(row, "chosen", "rejected")),
    ({"messages"}, lambda row: _dialogue(row, "messages", _messages(row, "messages"))),
    ({"conversations"}, _conversations),
    ({"prompt", "completion"}, lambda row: _completion(row, "completion")),
    ({"instruction", "output"}, lambda row: _instruction(row, "Alpaca", "instruction", "input", "output")),
    ({"instruction", "response"}, lambda row: _instruction(row, "Dolly", "instruction", "context", "response")),
    ({"prompt", "response"}, lambda row: _completion(row, "response")),
    ({"prompt"}, lambda row: Record(row, "prompt", _text_or_messages(row, "prompt"))),
    ({"instruction", "input"}, lambda row: _instruction(row, "Alpaca", "instruction", "input", "output")),
    ({"instruction"}, lambda row: _instruction(row, "Dolly", "instruction", "context", "response")),
    ({"question"}, lambda row: _instruction(row, "question/answer", "question", "context", "answer")),
    ({"text"}, lambda row: Record(row, "text", _field(row, "text"), whole=True)),
]


class Layouts:
    def __init__(self, settings: DataSettings) -> None:
        template, self._label = settings.prompt_template.replace("\\n", "\n"), settings.label_key
        self._context = template.removesuffix(f"{{{self._label}}}")
        if self._context == template:
            raise InputError(f"model.data.prompt_template must end with the label's placeholder, {{{self._label}}}")
        inputs = set(_PLACEHOLDER.findall(self._context))
        nemo = ({*inputs, self._label}, self._nemo_sft)
        # A template that the user wrote outranks every guess, and the default one only the guesses from one field.
        position = 0 if template != DataSettings().prompt_template else 8
        self._layouts = [*_LAYOUTS[:position], nemo, *_LAYOUTS[position:], *[(inputs, self._nemo_sft)] * bool(inputs)]

    def read(self, row: Row) -> Record:
        for keys, reader in self._layouts:
            if keys <= row.fields.keys():
                return reader(row)
        raise row.error(
            f"no known layout has the fields {list(row.fields)}. Expected messages, prompt/completion, "
            "prompt/chosen/rejected, instruction/response, input/output, conversations, prompt or text"
        )

    def _nemo_sft(self, row: Row) -> Record:
        # The space before the label goes with the label, since a word's token includes the space before it.
        context = self._context.removesuffix(" ")
        prompt = _PLACEHOLDER.sub(lambda match: _field(row, match[1]).strip(" "), context)
        if self._label not in row.fields:
            return Record(row, "NeMo input", prompt)
        return Record(
            row, "NeMo input/output", prompt, self._context[len(context) :] + _field(row, self._label).strip(" ")
        )
