"""Rows with a prompt, answers, or both. Any prompt field goes with any answer field."""

from dataclasses import replace
from typing import NamedTuple

from nemo_aligner.data.layouts import tools, transcripts
from nemo_aligner.data.layouts.messages import history, messages, text_or_messages
from nemo_aligner.data.layouts.names import DIALOGUES, REQUESTS
from nemo_aligner.data.layouts.values import field
from nemo_aligner.data.records import EMPTY_PROMPT, Answer, Messages, Record, Row, as_messages

_INSTRUCTIONS = ("instruction", "question", "problem")
_PROMPT_PARTS = (*REQUESTS, "context", "input", "system_prompt")
_KNOWN_AS = {
    "instruction/output": "Alpaca",
    "instruction/response": "Dolly",
    "conversations": "ShareGPT",
    "conversations/chosen/rejected": "ShareGPT pairs",
}


class Keys(NamedTuple):
    prompt: str | None
    answer: str | None = None
    rejected: str | None = None

    @property
    def layout(self) -> str:
        name = "/".join(filter(None, self))
        return f"{name} ({_KNOWN_AS[name]})" if name in _KNOWN_AS else name


def read(row: Row, keys: Keys, templates: bool | str) -> Record:
    """`templates` is `model.data.apply_chat_template`."""
    answer, rejected = (None if key is None else text_or_messages(row, key) for key in keys[1:])
    record = Record(row, keys.layout, _prompt(row, keys.prompt), answer, rejected)
    if keys.prompt in DIALOGUES:
        record = _dialogue(record)
    elif not record.prompt and transcripts.is_transcript(answer) and transcripts.is_transcript(rejected):
        record = _transcripts(record)
    if templates is True and keys.prompt not in _INSTRUCTIONS and transcripts.is_transcript(record.prompt):
        record = _in_turns(record)
    record = _with_shared_turns(record)
    is_chat = any(isinstance(part, list) for part in (record.prompt, record.answer, record.rejected))
    record = replace(record, instruction=is_chat or keys.prompt in _INSTRUCTIONS)
    if record.instruction or templates is True:
        record = _with_context(record)
    elif unused := [key for key in ("system", "history", "tools") if row.fields.get(key)]:
        row.note(f"whose '{unused[0]}' is left out, as their prompt is raw (see model.data.apply_chat_template)")
    _note_left_out(record, keys)
    return replace(record, unusable=EMPTY_PROMPT) if keys.prompt and _is_blank(record) else record


def _prompt(row: Row, key: str | None) -> Answer:
    if key is None:
        return ""
    prompt = messages(row, key) if key in DIALOGUES else text_or_messages(row, key)
    if isinstance(prompt, list):
        return prompt
    if key in ("instruction", "question"):
        return "\n\n".join(
            part for part in (prompt, field(row, "context", ""), field(row, "input", "")) if part.strip()
        )
    return prompt


def _dialogue(record: Record) -> Record:
    """A dialogue that ends on an answer has no other. One that awaits an answer is the prompt of the row's."""
    turns = record.prompt
    assert isinstance(turns, list)
    if not turns or turns[-1]["role"] != "assistant":
        return replace(record, whole=record.answer is None)
    if record.rejected is None:
        return replace(record, prompt=turns[:-1], answer=turns[-1:], whole=True)
    if turns[-1:] != as_messages(record.answer, "assistant")[-1:]:
        raise record.row.error("the dialogue of a pair must end before the answers, or with the chosen one")
    return replace(record, prompt=turns[:-1])


def _transcripts(record: Record) -> Record:
    chosen, rejected = str(record.answer), str(record.rejected)
    prompt = transcripts.shared_prompt(chosen, rejected)
    chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    if any(map(transcripts.has_turns, (chosen, rejected))):
        record.row.note("whose transcripts part before their last turn, so that later turns are trained as an answer")
    return replace(record, layout=f"{record.layout} (HH transcripts)", prompt=prompt, answer=chosen, rejected=rejected)


def _in_turns(record: Record) -> Record:
    """A prompt that is a transcript, as messages."""
    if (turns := transcripts.as_dialogue(str(record.prompt))) is None:
        record.row.note("whose Human and Assistant do not take turns, so that the whole prompt is one user message")
        return record
    answer, rejected = (each.strip() if isinstance(each, str) else each for each in (record.answer, record.rejected))
    return replace(record, prompt=turns, answer=answer, rejected=rejected)


def _with_shared_turns(record: Record) -> Record:
    """Turns that both sides begin with belong to the prompt. From a user's turn on, they are all of it."""
    prompt, answer, rejected = record.prompt, record.answer, record.rejected
    if not (isinstance(answer, list) and isinstance(rejected, list) and isinstance(prompt, str | list)):
        return record
    most = max(min(len(answer), len(rejected)) - 1, 0)
    if not (common := next((index for index in range(most) if answer[index] != rejected[index]), most)):
        return record
    earlier = as_messages(prompt or None, "user") if answer[0]["role"] == "assistant" else []
    return replace(record, prompt=earlier + answer[:common], answer=answer[common:], rejected=rejected[common:])


def _with_context(record: Record) -> Record:
    """What a templated row may hold beside its prompt."""
    row, prompt = record.row, record.prompt
    assert isinstance(prompt, str | list)
    turns: Messages = [*(history(row) if isinstance(prompt, str) else ()), *as_messages(prompt, "user")]
    system = field(row, "system", "")
    if system and not (turns and turns[0]["role"] == "system"):
        turns = as_messages(system, "system") + turns
    is_lone_text = isinstance(prompt, str) and len(turns) == 1
    return replace(record, prompt=prompt if is_lone_text else turns, tools=tools.definitions(row))


def _note_left_out(record: Record, keys: Keys) -> None:
    """Many data sets repeat a part of the prompt in a field of its own, which is no loss."""
    prompt = record.prompt
    assert isinstance(prompt, str | list)
    turns = [*as_messages(prompt, "user"), *as_messages(record.answer, "assistant")]
    for key in _PROMPT_PARTS:
        text = None if key in keys else record.row.fields.get(key)
        if isinstance(text, str) and not any(text.strip() in each["content"] for each in turns):
            record.row.note(f"whose '{key}' is left out of the prompt (see model.data.columns)")


def _is_blank(record: Record) -> bool:
    prompt = record.prompt
    assert isinstance(prompt, str | list)
    asked = [each for each in as_messages(prompt, "user") if each["role"] == "user"] or as_messages(prompt, "user")
    in_answer = [each for each in as_messages(record.answer, "assistant") if each["role"] == "user"]
    return not any(each["content"].strip() for each in (asked + in_answer)[-1:])
