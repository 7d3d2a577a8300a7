"""The one place where records become tokens, so that training, scoring and generation see the same prompt."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from nemo_aligner.data import nemo_chat
from nemo_aligner.data.chat_template import PLAIN_TEMPLATE, ChatTemplate
from nemo_aligner.data.records import Answer, Messages, NemoChat, Record, Span, as_messages
from nemo_aligner.data.settings import TextSettings
from nemo_aligner.data.tokens import decode, decode_after, encode, encode_spans
from nemo_aligner.errors import InputError


class Encoder:
    def __init__(self, tokenizer: Any, settings: TextSettings, stop_ids: Sequence[int] = ()) -> None:
        self.tokenizer, self.settings = tokenizer, settings
        self._end_ids = [id_ for id_ in dict.fromkeys([tokenizer.eos_token_id, *stop_ids]) if id_ is not None]
        bos = tokenizer.bos_token_id
        adds_bos = tokenizer.encode("a")[:1] == [bos] if settings.add_bos is None else settings.add_bos
        self._start = [bos] if adds_bos and bos is not None else []

    @cached_property
    def template(self) -> ChatTemplate:
        """A tokenizer without a template is given the one used here, and is exported with it."""
        if self.settings.apply_chat_template is False:
            return ChatTemplate(self.tokenizer, PLAIN_TEMPLATE)
        if not self.tokenizer.chat_template:
            self._check_chat_tokens()
            self.tokenizer.chat_template = nemo_chat.jinja_template(self.settings.chat_prompt_tokens)
        return ChatTemplate(self.tokenizer, self.tokenizer.get_chat_template())

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer: the model's own, and its template's if any row used that."""
        return list(dict.fromkeys([*self._end_ids, *(self.template.stop_ids if "template" in vars(self) else ())]))

    def dialogue(self, record: Record, answer: Answer | None = None) -> Messages | None:
        """The prompt and `answer` as messages, if the record is to be templated."""
        if isinstance(record.prompt, NemoChat):
            return None
        if isinstance(record.prompt, str) and not record.instruction:
            if self.settings.apply_chat_template is not True or not record.prompt:
                return None
            answer = answer.lstrip(" ") if isinstance(answer, str) else answer
        return as_messages(record.prompt or None, "user") + as_messages(answer, "assistant")

    def prompt(self, record: Record) -> tuple[list[int], tuple[str, ...]]:
        """The ids to generate from, and the strings that end an answer to them."""
        if isinstance(record.prompt, NemoChat):
            tokens = self.settings.chat_prompt_tokens
            return self._raw(nemo_chat.prompt(record.prompt, tokens)), (tokens.turn_start,)
        if messages := self.dialogue(record):
            with self._templating(record):
                return encode(self.tokenizer, self.template.render(messages, True)), self.template.end_strings
        return self._raw(str(record.prompt or "")), ()

    def supervised(self, record: Record, answer: Answer | None) -> tuple[list[int], list[bool]]:
        """Ids, and which of them are trained."""
        if isinstance(record.prompt, NemoChat):
            self._check_chat_tokens()
            return self._raw_spans(nemo_chat.spans(record.prompt, self.settings.chat_prompt_tokens), end=False)
        if isinstance(record.prompt, str) and answer is None:
            return self._raw_spans([Span(record.prompt, trained=record.whole)], self.settings.add_eos)
        if (messages := self.dialogue(record, answer)) is not None:
            first_trained = 0 if record.whole else len(self.dialogue(record) or ())
            with self._templating(record):
                return encode_spans(self.tokenizer, self.template.spans(messages, first_trained))
        return self._raw_spans([Span(str(record.prompt)), Span(str(answer), trained=True)], self.settings.add_eos)

    def scored(self, record: Record, answer: Answer | None) -> list[int]:
        """The ids that a reward model reads: those that Transformers gives the whole text."""
        if isinstance(record.prompt, NemoChat):
            tokens = self.settings.chat_prompt_tokens
            if answer is None:
                return self._raw("".join(span.text for span in nemo_chat.spans(record.prompt, tokens)))
            ending = str(answer).removesuffix(tokens.end_of_turn) + tokens.end_of_turn + tokens.turn_start
            return self._raw(nemo_chat.prompt(record.prompt, tokens) + ending)
        is_whole_text = isinstance(record.prompt, str) and answer is None
        if not is_whole_text and (messages := self.dialogue(record, answer)):
            with self._templating(record):
                return encode(self.tokenizer, self.template.render(messages))
        return self._raw_spans([Span(f"{record.prompt or ''}{answer or ''}")], self.settings.append_eod)[0]

    def response(self, prompt: Sequence[int], ids: Sequence[int], end_strings: Sequence[str]) -> str:
        """The text of generated ids, without the token or string that ended them."""
        ids = ids[:-1] if len(ids) and ids[-1] in self.stop_ids else ids
        text = decode_after(self.tokenizer, prompt, ids, skip_special=True)
        last = len(decode_after(self.tokenizer, prompt, ids[:-1], skip_special=True))
        ends = [text.find(end, max(last - len(end), 0)) for end in end_strings]
        return text[: min((index for index in ends if index >= 0), default=len(text))]

    def _raw(self, text: str) -> list[int]:
        return self._raw_spans([Span(text)], end=False)[0]

    def _raw_spans(self, spans: Sequence[Span], end: bool) -> tuple[list[int], list[bool]]:
        ids, mask = encode_spans(self.tokenizer, spans)
        if ids and self._start and ids[:1] != self._start:
            ids, mask = self._start + ids, [False, *mask]
        if ids and end and self._end_ids and ids[-1] not in self._end_ids:
            ids, mask = [*ids, self._end_ids[0]], [*mask, spans[-1].trained]
        return ids, mask

    def _check_chat_tokens(self) -> None:
        for name in ("system_turn_start", "turn_start"):
            token = getattr(self.settings.chat_prompt_tokens, name)
            if token not in decode(self.tokenizer, encode(self.tokenizer, token)):
                raise InputError(
                    f"the tokenizer cannot represent {token!r}, which NeMo's chat template needs. Set "
                    f"model.data.chat_prompt_tokens.{name} to text that it can, such as \"'<extra_id_1>'\""
                )

    @contextmanager
    def _templating(self, record: Record) -> Iterator[None]:
        try:
            yield
        except (TemplateError, ValueError) as error:
            raise record.row.error(f"the tokenizer's chat template fails on this dialogue: {error}") from None
