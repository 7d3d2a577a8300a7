"""Dialogues written out as `Human:` and `Assistant:` paragraphs, as in Anthropic's HH data."""

import re

from nemo_aligner.data.records import Messages

_SPEAKER = re.compile(r"(?:\A\s*|\n\r?\n)(Human|Assistant):")
_ANSWER = r"\n\r?\nAssistant:"


def is_transcript(text: object) -> bool:
    return isinstance(text, str) and text.lstrip().startswith("Human:")


def has_turns(text: str) -> bool:
    return bool(_SPEAKER.search(text))


def as_dialogue(prompt: str) -> Messages | None:
    """None unless the speakers take turns, and the human is last. A speaker's name may be in what the other wrote."""
    _, *parts = _SPEAKER.split(re.sub(f"{_ANSWER}$", "", prompt.rstrip()))
    speakers, roles = parts[::2], {"Human": "user", "Assistant": "assistant"}
    if speakers != ["Human", *["Assistant", "Human"] * (len(speakers) // 2)]:
        return None
    return [{"role": roles[who], "content": said.strip()} for who, said in zip(speakers, parts[1::2], strict=True)]


def shared_prompt(chosen: str, rejected: str) -> str:
    """Through the last `Assistant:` that both reach alike."""
    ends = (found.end() for found in reversed(list(re.finditer(_ANSWER, chosen))))
    return next((chosen[:end] for end in ends if rejected.startswith(chosen[:end])), "")
