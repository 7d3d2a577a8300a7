"""Reads what a model generated as an assistant's message: its text, its reasoning and its tool calls.

Transformers' response templates do the parsing. A tokenizer's own is used if it has one. Otherwise the model's chat
template writes a test call, and the first of `CALL_FORMATS` that reads it back is used.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from nemo_aligner.console import log
from nemo_aligner.data.encode.call_formats import CALL_FORMATS, CallFormat, Fields
from nemo_aligner.data.encode.dialogue import Dialogue, Inexpressible
from nemo_aligner.data.encode.encoder import Context, Encoder
from nemo_aligner.data.encode.template import FAILURES, ChatTemplate
from nemo_aligner.data.encode.tokens import BREAK, any_of, as_text, decode, decode_after
from nemo_aligner.data.reasoning import TAGS, opened_reasoning, split_reasoning
from nemo_aligner.data.records import Record, Tools
from nemo_aligner.errors import InputError

_MAX_DEPTH = 64
_TAIL = 32  # enough tokens for a reasoning tag that is spelled out, and the white space after it
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_INCOMPLETE = "it is incomplete or not in the required format"

_TEST_CALL = {"type": "function", "function": {"name": "look_up", "arguments": {"city": "Oslo", "days": 2}}}
_TEST_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "a"}, "days": {"type": "integer", "description": "b"}},
    "required": ["city", "days"],
}
_TEST_TOOLS: Tools = [
    {"type": "function", "function": {"name": "look_up", "description": "c", "parameters": _TEST_SCHEMA}}
]


class Reply(NamedTuple):
    """One turn of the model's."""

    message: dict[str, Any]
    """The `role` and `content`, with `reasoning_content` and `tool_calls` if there are any."""
    problem: str | None
    """A sentence for the model, if it began a call that cannot be read. The whole turn is then the `content`."""


class _Turn(NamedTuple):
    """A turn's text, and how to parse it."""

    response_template: ResponseTemplate
    is_own: bool
    """Whether that template is the tokenizer's own."""
    prefix: str
    """What the parser must see of the prompt."""
    inline: str
    """Reasoning that the chat template has no place for. It stays in the content, but is not searched for calls."""
    text: str
    call_start: str
    """A pattern for the start of a call."""
    prefill: str


class _Parts(NamedTuple):
    """What the parser found in a turn."""

    content: str
    reasoning: str
    calls: list[Any]
    ends_in_call: bool
    """Whether it was the end of the text, and no marker, that closed the last call."""


class _BadCall(ValueError):
    """Raised for a call that cannot be run. The message is for the model."""


class ReplyReader:
    """Turns the ids that a model generated in one turn into an assistant's message."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        added = {id_: each for id_, each in self._tokenizer.added_tokens_decoder.items() if each.content.strip()}
        self._added_ids, self._last_id = set(added), max(self._tokenizer.get_vocab().values())
        self._added = any_of(each.content for each in added.values())
        tags = "".join([*TAGS, *TAGS.values()])
        self._hidden = any_of(each.content for each in added.values() if each.special and each.content not in tags)
        self._own = _own_template(self._tokenizer)
        self._format_of, self._response_template = cache(_format_of), cache(self._choose_response_template)

    def check(self, record: Record) -> None:
        """Raise `InputError` if the record has tools, but the calls that its chat template writes cannot be read."""
        if not record.tools:
            return
        if "tool_calls" not in self._response_template(self._encoder.formats.template_for(record), True).fields:
            raise InputError(
                "there are tools, but the chat template writes no tool calls in a known format "
                f"({'; '.join(each.name for each in CALL_FORMATS)}). Set model.data.chat_template to a file or a "
                "model whose template does, or describe the format as `response_template` in tokenizer_config.json"
            )

    def read(self, record: Record, context: Context, ids: Sequence[int]) -> Reply:
        """Read the turn that follows `context.ids`. It never raises, whatever the model wrote.

        Calls are looked for only if the record has tools. After a prefill, the message holds only what the model added.
        """
        context, ids = replace(context, ids=self._known(context.ids)), self._known(ids)
        problem = None
        if record.tools or self._encoder.formats.messages(record) is not None:
            try:
                return Reply(self._message(record, context, ids), None)
            except FAILURES as error:
                problem = f"The tool call could not be read: {_reason(error)}." if record.tools else None
        return Reply({"role": "assistant", "content": self._encoder.response(context, ids)}, problem)

    def so_far(self, record: Record, context: Context, ids: Sequence[int]) -> dict[str, str]:
        """The start of the `content` and `reasoning_content` of a turn that is still being generated, for streaming.

        It stops before the first call, and before anything that may yet become a marker or an end string.
        """
        context = replace(context, ids=self._known(context.ids))
        text = self._text(context.ids, self._known(ids)).rstrip("\ufffd")
        begun = (n for end in context.end_strings for n in range(1, len(end) + 1) if text.endswith(end[:n]))
        turn = self._turn(record, context, text[: -max(begun, default=0) or None])
        content, reasoning = "", ""
        with suppress(*FAILURES):
            content, reasoning = _before_calls(turn.response_template, turn.prefix, turn.text)
        return self._texts(turn, re.split(turn.call_start, content, maxsplit=1)[0], reasoning)

    def _message(self, record: Record, context: Context, ids: list[int]) -> dict[str, Any]:
        text, ending = self._split_ending(context, ids)
        turn = self._turn(record, context, text)
        # Unlike our formats, a tokenizer's own template may need the stop token, and may accept a call that is cut off.
        stop = ending if turn.is_own else ""
        parts = _parse(turn.response_template, turn.prefix, turn.text + stop, record.tools)
        is_cut_off = turn.is_own and parts.ends_in_call and not ending
        if is_cut_off or re.search(turn.call_start, parts.content):
            raise _BadCall(_INCOMPLETE)
        calls = {"tool_calls": list(map(_checked, parts.calls))} if parts.calls else {}
        return {"role": "assistant", **self._texts(turn, parts.content.removesuffix(stop), parts.reasoning), **calls}

    def _turn(self, record: Record, context: Context, text: str) -> _Turn:
        template = self._encoder.formats.template_for(record)
        response_template = self._response_template(template, bool(record.tools))
        is_own = self._own is not None and (not record.tools or response_template is self._own)
        prefill, inline = self._prefill(record, context), ""
        if is_own and not prefill:
            prefix = self._text([], context.ids)
        else:
            prefix = _open_tag(template, decode(self._tokenizer, context.ids[-_TAIL:]), prefill)
        if not (is_own or template.reasoning_tags) and text.lstrip().startswith(tuple(TAGS)):
            rest = split_reasoning(text)[1] or ""
            inline, text = text.removesuffix(rest), rest
        call_format = self._format_of(template) if record.tools else None
        call_start = call_format.begins if call_format else "(?!)"
        return _Turn(response_template, is_own, prefix, inline, text, call_start, prefill)

    def _texts(self, turn: _Turn, content: str, reasoning: str) -> dict[str, str]:
        content, reasoning = self._plain(turn.inline + content).rstrip(), self._plain(reasoning).strip()
        texts = {"content": content if turn.prefill else content.lstrip()}
        return texts | ({"reasoning_content": reasoning} if reasoning else {})

    def _choose_response_template(self, template: ChatTemplate, has_tools: bool) -> ResponseTemplate:
        if self._own and has_tools and "tool_calls" in self._own.fields:
            return self._own
        if self._own and not has_tools:
            fields = {name: each for name, each in self._own.fields.items() if name != "tool_calls"}
            return replace(self._own, fields=fields)
        known = call_format.fields if (call_format := self._format_of(template)) else {}
        return _compile(template, {name: each for name, each in known.items() if has_tools or name != "tool_calls"})

    def _known(self, ids: Sequence[int]) -> list[int]:
        """A model can have more outputs than its tokenizer has tokens. Those ids have no text."""
        return [int(id_) for id_ in ids if 0 <= id_ <= self._last_id]

    def _split_ending(self, context: Context, ids: list[int]) -> tuple[str, str]:
        """The turn's text, and the token or string that ended it, which is empty if the turn was cut off."""
        if ids and ids[-1] in (*self._encoder.stop_ids, *context.stop_ids):
            return self._text(context.ids, ids[:-1]), decode(self._tokenizer, ids[-1:])
        text = self._text(context.ids, ids)
        last = len(self._text(context.ids, ids[:-1])) if context.end_strings else 0
        found = (text.find(end, max(last - len(end) + 1, 0)) for end in context.end_strings)
        end = min((index for index in found if index >= 0), default=len(text))
        return text[:end], text[end:]

    def _text(self, before: list[int], ids: list[int]) -> str:
        """Decode `ids`. An added token that is spelled out with ordinary ones is escaped, so that it is no marker."""
        pieces = []
        for is_added, group in groupby(ids, self._added_ids.__contains__):
            run = list(group)
            piece, before = decode_after(self._tokenizer, before, run), run
            pieces.append(piece if is_added else as_text(piece, self._added))
        return "".join(pieces)

    def _plain(self, text: str) -> str:
        return self._hidden.sub("", text).replace(BREAK, "").encode(errors="replace").decode()

    def _prefill(self, record: Record, context: Context) -> str:
        """The start of this turn's text, if the prompt has written it. Later turns have none."""
        if not (record.prefilled and isinstance(record.prompt, list)):
            return ""
        prefill = record.prompt[-1]["content"]
        return prefill if decode(self._tokenizer, context.ids).rstrip().endswith(prefill.strip()) else ""


def _own_template(tokenizer: Any) -> ResponseTemplate | None:
    try:
        return load_response_template(own) if (own := getattr(tokenizer, "response_template", None)) else None
    except FAILURES as error:
        log.warning("the tokenizer's response_template is not used, because Transformers cannot load it: %s", error)
        return None


def _compile(template: ChatTemplate, fields: Fields) -> ResponseTemplate:
    """A response template with `fields`, for one turn's text. It also reads the chat template's reasoning tags."""
    common: Fields = {"content": {"content_args": {"strip": False}}}
    if tags := template.reasoning_tags:
        common["reasoning_content"] = {"open": tags[0], "close": tags[1]}
    return load_response_template({"start_anchor_pattern": r"\A", "fields": common | fields})


def _format_of(template: ChatTemplate) -> CallFormat | None:
    """The first format that reads back a call written by `template`, or None."""
    called = {"role": "assistant", "content": "", "tool_calls": [{"id": "call00000", **_TEST_CALL}]}
    try:
        prompt, answer = Dialogue(template, [{"role": "user", "content": "Hi"}, called], _TEST_TOOLS, {}).exchange(1)
        text = answer.removesuffix(template.call_ending.stop)
    except (Inexpressible, *FAILURES):
        return None
    for each in CALL_FORMATS:
        with suppress(*FAILURES):
            parts = _parse(_compile(template, each.fields), _open_tag(template, prompt), text, _TEST_TOOLS)
            if parts.calls == [_TEST_CALL]:
                return each
    return None


def _open_tag(template: ChatTemplate, prompt: str, prefill: str = "") -> str:
    """The tag that opens the reasoning, if the model's turn starts inside it."""
    if not (tags := template.reasoning_tags):
        return ""
    is_open = prefill.rfind(tags[0]) > prefill.rfind(tags[1]) or opened_reasoning(prompt, dict([tags]))
    return tags[0] if is_open else ""


def _parse(response_template: ResponseTemplate, prefix: str, text: str, tools: Tools | None) -> _Parts:
    """Parse `text`. Its events are collected, because the parser's message keeps only the last piece of each field."""
    parser = ResponseParser(response_template, prefix, tools=list(tools or ()))
    found: dict[str, list[Any]] = defaultdict(list)
    events, last_events = parser.feed(text), parser.finalize()[1]
    for event in events + last_events:
        if event["type"] == "region_close":
            found[event["field"]] += event["value"] if isinstance(event["value"], list) else [event["value"]]
    reasoning = "\n".join(each for name in _REASONING_FIELDS for each in found[name])
    ends_in_call = bool(last_events) and last_events[-1]["field"] == "tool_calls"
    return _Parts("".join(found["content"]), reasoning, found["tool_calls"], ends_in_call)


def _before_calls(response_template: ResponseTemplate, prefix: str, text: str) -> tuple[str, str]:
    """The content and the reasoning that an unfinished `text` has settled, up to its first call."""
    events = ResponseParser(response_template, prefix).feed(text)
    content = reasoning = ""
    for event in takewhile(lambda event: event["field"] != "tool_calls", events):
        if event["field"] == "content":
            content += event.get("text", "")
        elif event["field"] in _REASONING_FIELDS:
            reasoning += event.get("text", "\n" if event["type"] == "region_close" else "")
    return content, reasoning


def _checked(call: Any) -> dict[str, Any]:
    """The call in its standard form. Raises if it is not a name with arguments that can be written as JSON."""
    function = call.get("function", call) if isinstance(call, dict) else {}
    name, arguments = _unescaped(function["name"]), _unescaped(function["arguments"])
    if not (isinstance(name, str) and name):
        raise _BadCall("the tool's name must be a string that is not empty")
    if not isinstance(arguments, dict):
        raise _BadCall("the arguments must be a JSON object")
    try:
        json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise _BadCall("it holds a number that is not finite, or text that is not valid Unicode") from None
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _unescaped(value: Any, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise _BadCall(f"the arguments are nested more than {_MAX_DEPTH} levels deep")
    if isinstance(value, dict):
        return {_unescaped(key): _unescaped(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_unescaped(each, depth + 1) for each in value]
    return value.replace(BREAK, "") if isinstance(value, str) else value


def _reason(error: Exception) -> str:
    if isinstance(error.__cause__, json.JSONDecodeError):
        return f"it is not valid JSON ({error.__cause__.msg})"
    return str(error) if isinstance(error, _BadCall) else _INCOMPLETE
