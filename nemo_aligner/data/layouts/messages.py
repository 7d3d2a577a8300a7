"""OpenAI's and ShareGPT's turns, as the messages that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any

from nemo_aligner.data.layouts import tools
from nemo_aligner.data.layouts.values import entries, field, folded, objects, string, structure
from nemo_aligner.data.records import Answer, Messages, Row

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
# In a cell: a list of messages, or one from the assistant. Other JSON there is text that the model is to read or write.
_WRITTEN_OUT = re.compile(
    r"""\s*\[\s*\{\s*["']\s*(role|from|content|value)\s*["']\s*:"""
    r"""|\s*\{\s*["'](role|from)["']\s*:\s*["'](assistant|gpt)["']""",
    re.IGNORECASE,
)


def messages(row: Row, key: str) -> Messages:
    items = objects(row, row.fields[key], f"'{key}'")
    is_padded = any(item.get("tool_calls", ()) is None for item in items)
    return [_message(row, item, f"message {number} in '{key}'", is_padded) for number, item in enumerate(items, 1)]


def text_or_messages(row: Row, key: str) -> Answer:
    value = row.fields[key]
    is_list = isinstance(value, list | tuple | Mapping) or (row.cells and _WRITTEN_OUT.match(str(value)))
    return messages(row, key) if is_list else field(row, key)


def history(row: Row) -> Messages:
    """Alpaca's earlier exchanges."""
    exchanges = structure(row, row.fields.get("history") or [], "'history'")
    if isinstance(exchanges, list | tuple) and exchanges and isinstance(exchanges[0], Mapping):
        return messages(row, "history")
    if not isinstance(exchanges, list | tuple) or any(
        not isinstance(each, list | tuple) or len(each) != 2 for each in exchanges
    ):
        raise row.error("'history' must be a list of [request, answer] pairs; or set model.data.columns={history:null}")
    return [
        {"role": role, "content": string(row, text, "each turn of 'history'")}
        for exchange in exchanges
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def _message(row: Row, item: Mapping[str, Any], what: str, is_padded: bool) -> dict[str, Any]:
    given = entries(row, item, what)
    speaker = folded(string(row, given.get("role", given.get("from")), f"the role of {what}"))
    if speaker not in ROLES:
        raise row.error(f"{what} has the role {speaker!r:.60}; use system, user, assistant or tool")
    role, content = ROLES[speaker], given.get("content", given.get("value"))
    called = given.get("tool_calls") or given.get("function_call")
    if speaker == "function_call":
        called, content = called or content, None
    calls = tools.calls(row, called, what, is_padded) if called else []
    if calls and role != "assistant":
        raise row.error(f"{what} has tool calls, but only the assistant can make them")
    message = {"role": role, "content": "" if calls and content is None else _content(row, content, role, what)}
    message |= {key: string(row, given[key], f"'{key}' of {what}") for key in _PASSED_ON if key in given}
    if given.get("weight", 1) not in (0, 1):
        raise row.error(f"'weight' of {what} is {given['weight']!r:.60}; use 1 to train the turn, or 0 not to")
    return message | ({"tool_calls": calls} if calls else {}) | ({} if given.get("weight", 1) else {"weight": 0})


def _content(row: Row, content: Any, role: str, what: str) -> str:
    parts = content if isinstance(content, list | tuple) else [content]
    is_parts = all(isinstance(part, Mapping) and "type" in map(folded, part) for part in parts)
    if role == "tool" and isinstance(content, Mapping | list) and not (parts is content and parts and is_parts):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list | tuple):
        return "".join(_part(row, part, what) for part in parts)
    return string(row, content, f"the content of {what}")


def _part(row: Row, part: Any, what: str) -> str:
    if isinstance(part, Mapping):
        given = entries(row, part, what)
        if folded(kind := given.get("type", "text")) not in _TEXT_PARTS:
            raise row.error(f"{what} has a part of the type {kind!r:.60}, but only text parts can be used")
        part = given.get("text")
    return string(row, part, f"each part of {what}")
