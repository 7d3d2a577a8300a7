"""Finding the assistant's turns in an unedited chat template.

A turn is located by rendering the dialogue again with a marker in its place and seeing what changed. Nothing is
searched for in the rendered text, so no message can pose as a turn.
"""

from datetime import date
from typing import Any

from jinja2 import TemplateError

from nemo_aligner.data.records import Messages, Span

_MARK = "\ue000\ue001"

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}{% endfor %}"
)


def _common_start(a: str, b: str) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str, today: date) -> None:
        self._tokenizer, self.source, self._today = tokenizer, source, today
        self._special = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        exchange = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARK}]
        between = self.render([*exchange, {"role": "user", "content": _MARK}]).split(_MARK)
        if len(between) < 3:
            raise TemplateError("it does not render the messages' content")
        before, _, at_end = self.render(exchange).partition(_MARK)
        prompt = self.render(exchange[:1], for_generation=True)
        self.opening = before[len(prompt) :] if before.startswith(prompt) else ""
        """What the model writes before an answer's content, such as a space."""

        # What the model must write to end an answer: within a dialogue, and after its last message.
        shared = at_end[: _common_start(between[1], at_end)].rstrip()
        self._closing = self._through_special(between[1]) or shared or between[1].rstrip()
        self._last_closing = self._through_special(at_end) or self._closing
        if not (self._through_special(self._last_closing) or shared):
            self._last_closing = tokenizer.eos_token or self._closing
        closings = dict.fromkeys([self._closing, self._last_closing])
        self.stop_ids = [id_ for text, id_ in self._special.items() if any(each.endswith(text) for each in closings)]
        self.end_strings = tuple(each.strip() for each in closings if each.strip() and not self._through_special(each))
        self.padding = self._closing[: len(self._closing) - len(self._closing.lstrip())]
        """The white space between an answer's content and its end marker."""

    def render(self, messages: Messages, for_generation: bool = False) -> str:
        return self._tokenizer.apply_chat_template(
            messages,
            chat_template=self.source,
            tokenize=False,
            add_generation_prompt=for_generation,
            date_string=self._today.strftime("%d %b %Y"),
        )

    def spans(self, messages: Messages, first_trained: int) -> list[Span]:
        """The dialogue, with each assistant turn from `first_trained` on trained through its end-of-turn marker."""
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant" and i >= first_trained]
        if not turns:
            return []
        messages = messages[: turns[-1] + 1]
        text = self.render(messages)
        spans, done = [], 0
        for turn in turns:
            start, end = self._locate(messages, turn, text)
            if turn == turns[-1]:
                answer = text[start:end] + self._last_closing
            else:
                end += len(self._closing) if text.startswith(self._closing, end) else 0
                answer = text[start:end]
            spans += [Span(text[done:start]), Span(answer, trained=True)]
            done = end
        return spans

    def flaw(self, messages: Messages, spans: list[Span]) -> str | None:
        """Why training on the last answer in `spans` would not teach the model to generate it."""
        turn = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
        if "".join(messages[turn]["content"].split()) not in "".join(spans[-1].text.split()):
            return "changes or drops part of the answer"
        if turn and "".join(span.text for span in spans[:-1]) != self.render(messages[:turn], for_generation=True):
            return "ends its generation prompt with text that it does not put before a finished answer"
        return None

    def _locate(self, messages: Messages, turn: int, text: str) -> tuple[int, int]:
        marked = self.render([*messages[:turn], {**messages[turn], "content": _MARK}, *messages[turn + 1 :]])
        start = _common_start(marked, text)
        after = marked[start:].partition(_MARK)[2]
        end = len(text) - _common_start(after[::-1], text[start:][::-1])
        # What a template puts between its generation prompt and the content is also the model's to write.
        prompt = self.render(messages[:turn], for_generation=True) if turn else text
        return len(prompt) if len(prompt) < start and text.startswith(prompt) else start, end

    def _through_special(self, text: str) -> str:
        """`text` up to the end of its first special token, or nothing if it has none."""
        found = [(text.index(token), -len(token)) for token in self._special if token in text]
        return text[: min(found)[0] - min(found)[1]] if found else ""
