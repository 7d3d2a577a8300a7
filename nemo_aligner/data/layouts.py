"""Recognising a row's layout by its fields."""

import re
from collections.abc import Mapping
from typing import Any

from nemo_aligner.data import pretokenized
from nemo_aligner.data.records import Answer, Messages, NemoChat, Record, Row, Turn, as_messages
from nemo_aligner.data.settings import DataSettings
from nemo_aligner.errors import InputError

_REQUESTS = ("prompt", "instruction", "question")
_ANSWERS = ("completion", "response", "output", "answer")
_PAIRS = (("chosen_response", "rejected_response"), ("chosen", "rejected"))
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


def _turns(row: Row, key: str) -> tuple[Turn, ...]:
    return tuple(
        Turn(
            _string(row, turn.get("from"), f"'from' of turn {number}"),
            _string(row, turn.get("value"), f"'value' of turn {number}"),
            None if turn.get("label") is None else _string(row, turn["label"], f"'label' of turn {number}"),
        )
        for number, turn in enumerate(_objects(row, key), 1)
    )


def responses(row: Row) -> list[tuple[str, Row]]:
    """The text of each response in a SteerLM 2.0 row, and its fields."""
    if "responses" not in row.fields:
        raise row.error("the row has no 'responses'; write SteerLM 2.0 rows with `nemo-aligner steerlm sample`")
    items = enumerate(zip(_turns(row, "responses"), _objects(row, "responses"), strict=True), 1)
    return [(turn.text, Row(fields, f"{row.where}, response {number}")) for number, (turn, fields) in items]


def _labelled_prompt(row: Row) -> Record:
    """A SteerLM 2.0 row, as a dialogue whose last answer has its label but no text yet."""
    turns = _turns(row, "prompt_turns")
    speakers = {turn.speaker for turn in _turns(row, "responses")} if row.fields.get("responses") else {"Assistant"}
    if len(turns) % 2 == 0 or len(speakers) > 1 or turns[-1].speaker in speakers:
        raise row.error("'prompt_turns' must be an odd number of turns, and one other speaker must give all responses")
    answer = Turn(speakers.pop(), "", _field(row, "label"))
    chat = NemoChat(_field(row, "system", ""), turns[-1].speaker, "VALUE_TO_TEXT", (*turns, answer))
    return Record(row, "SteerLM 2.0", chat, whole=True)


def _conversations(row: Row) -> Record:
    turns, system = _turns(row, "conversations"), _field(row, "system", "")
    if row.fields.get("mask") is None and all(turn.speaker in _SHAREGPT_ROLES for turn in turns):
        messages = [{"role": _SHAREGPT_ROLES[turn.speaker], "content": turn.text} for turn in turns]
        return _dialogue(row, "ShareGPT", as_messages(system or None, "system") + messages)
    chat = NemoChat(system, _field(row, "mask", "User"), _field(row, "type", "") or None, turns)
    if chat.type not in (None, "VALUE_TO_TEXT", "TEXT_TO_VALUE"):
        raise row.error(f"'type' is '{chat.type}'; use VALUE_TO_TEXT or TEXT_TO_VALUE, or leave it out")
    if all(turn.speaker != chat.mask for turn in turns):
        raise row.error(f"no turn is from '{chat.mask}'; set 'mask' to the speaker whose turns are not trained")
    return Record(row, "NeMo chat", chat, whole=True)


def _first_of(row: Row, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in row.fields), None)


def _prompted(row: Row, answer_key: str | None, rejected_key: str | None = None) -> Record:
    """A row with a prompt field, answer fields, or both. Any prompt field goes with any answer field."""
    answer, rejected = (None if key is None else _text_or_messages(row, key) for key in (answer_key, rejected_key))
    key = _first_of(row, (*_REQUESTS, "input"))
    prompt = "" if key is None or (rejected and row.fields[key] is None) else _text_or_messages(row, key)
    instruction = key in ("instruction", "question")
    if instruction and isinstance(prompt, str):
        parts = (prompt, _field(row, "context", ""), _field(row, "input", ""))
        prompt = "\n\n".join(part for part in parts if part.strip())
        if system := _field(row, "system", ""):
            prompt = as_messages(system, "system") + as_messages(prompt, "user")
    if isinstance(answer, list) and isinstance(rejected, list):
        # Turns that both sides begin with belong to the prompt. From a user's turn on, they are all of it.
        most = max(min(len(answer), len(rejected)) - 1, 0)
        common = next((index for index in range(most) if answer[index] != rejected[index]), most)
        if common:
            earlier = as_messages(prompt or None, "user") if answer[0]["role"] == "assistant" else []
            prompt, answer, rejected = earlier + answer[:common], answer[common:], rejected[common:]
    layout = "/".join(filter(None, (key, answer_key, rejected_key)))
    return Record(row, layout, prompt, answer, rejected, instruction=instruction or isinstance(answer, list))


class Layouts:
    def __init__(self, settings: DataSettings) -> None:
        template, self._label = settings.prompt_template.replace("\\n", "\n"), settings.label_key
        self._context = template.removesuffix(f"{{{self._label}}}")
        if self._context == template:
            raise InputError(f"model.data.prompt_template must end with the label's placeholder, {{{self._label}}}")
        self._mask_marks = settings.packed_mask_marks
        self._inputs = set(_PLACEHOLDER.findall(self._context))
        self._is_users_own = template != DataSettings().prompt_template

    def read(self, row: Row) -> Record:
        fields = row.fields.keys()
        if "seq_start_id" in fields:
            return pretokenized.packed_sft(row, self._mask_marks)
        if "seq_boundaries" in fields:
            return pretokenized.packed_pairs(row)
        if "topk_logits" in fields:
            return pretokenized.stored_logits(row)
        if "prompt_turns" in fields:
            return _labelled_prompt(row)
        fits_template = self._inputs <= fields and (bool(self._inputs) or self._label in fields)
        if fits_template and self._is_users_own:
            return self._nemo_sft(row)
        for chosen, rejected in _PAIRS:
            if chosen in fields and rejected in fields:
                return _prompted(row, chosen, rejected)
        if "messages" in fields:
            return _dialogue(row, "messages", _messages(row, "messages"))
        if "conversations" in fields:
            return _conversations(row)
        if _first_of(row, _REQUESTS):
            answer_key = _first_of(row, _ANSWERS)
            # Beside a `prompt`, an `answer` is a reward function's reference, and need not be text.
            return _prompted(row, None if answer_key == "answer" and "prompt" in fields else answer_key)
        if "text" in fields and not (fits_template and self._label in fields):
            return Record(row, "text", _field(row, "text"), whole=True)
        if fits_template:
            return self._nemo_sft(row)
        if "problem" in fields:
            answer = _field(row, "solution") if "solution" in fields else None
            return Record(row, "problem/solution", _field(row, "problem"), answer, instruction=True)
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
