"""Dialogues written out as `Human:` and `Assistant:` paragraphs, as in Anthropic's HH data."""

import re

from nemo_aligner.data.records import Messages

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_ANSWER = "\n\nAssistant:"


def is_transcript(text: object) -> bool:
    return isinstance(text, str) and text.lstrip().startswith("Human:")


def as_dialogue(text: str) -> Messages | None:
    """None unless the speakers take turns. Otherwise a speaker's name may be a part of what the other wrote."""
    _, *parts = _SPEAKER.split(text)
    speakers, roles = parts[::2], {"Human": "user", "Assistant": "assistant"}
    if any(speaker != ("Human", "Assistant")[index % 2] for index, speaker in enumerate(speakers)):
        return None
    return [{"role": roles[who], "content": said.strip()} for who, said in zip(speakers, parts[1::2], strict=True)]


def shared_prompt(chosen: str, rejected: str) -> str:
    """Through the last `Assistant:` that both reach alike."""
    ends = (found.end() for found in reversed(list(re.finditer(_ANSWER, chosen))))
    return next((chosen[:end] for end in ends if rejected.startswith(chosen[:end])), "")
