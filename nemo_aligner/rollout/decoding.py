"""The state of a response being generated, and the rule that stops it."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from nemo_aligner.batch.sample import ints
from nemo_aligner.data.encode.tokens import decode, decode_after
from nemo_aligner.rollout.base import Generated, Request


@dataclass(eq=False)
class Decoding:
    """One request in progress, with the tokens and log-probs generated so far."""

    index: int
    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False
    cancelled: bool = False

    def __post_init__(self) -> None:
        self.prompt: list[int] = self.request.prompt.tolist()

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def done(self) -> bool:
        return self.stopped or self.cancelled or len(self.tokens) >= self.request.stopping.max_new_tokens


class StopRule:
    """Appends tokens to a `Decoding`, and detects stop tokens and end strings."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._known_ids = tokenizer, len(tokenizer)
        self._may_end = lru_cache(maxsize=1 << 18)(self._may_end_one_of)

    def extend(self, decoding: Decoding, token: int, logprob: float) -> None:
        decoding.tokens.append(token)
        decoding.logprobs.append(logprob)
        decoding.stopped = self._stops(decoding)

    def generated(self, decoding: Decoding) -> Generated:
        finished = decoding.stopped and max(decoding.tokens) < self._known_ids
        return Generated(ints(decoding.tokens), np.array(decoding.logprobs, np.float32), finished)

    def _may_end_one_of(self, token: int, ends: tuple[str, ...]) -> bool:
        """False if the token cannot write an end string's last character, so that most need no decoding.

        Decoded alone, a token can be part of a character, or lose its spaces. Some tokenizers strip newlines too.
        """
        text = decode(self._tokenizer, [token])
        return "\ufffd" in text or any(end[-1] in text or self._may_be_stripped(end[-1]) for end in ends)

    def _may_be_stripped(self, character: str) -> bool:
        if not character.isspace():
            return False
        ids = self._tokenizer.encode(character, add_special_tokens=False)
        return character == " " or character not in decode(self._tokenizer, ids)

    def _stops(self, decoding: Decoding) -> bool:
        """Whether the newest token is a stop token, or completes an end string."""
        tokens, stopping = decoding.tokens, decoding.request.stopping
        if len(tokens) < stopping.min_new_tokens:
            return False
        if tokens[-1] in stopping.stop_ids:
            return True
        if not ((ends := stopping.end_strings) and self._may_end(tokens[-1], ends)):
            return False
        window = tokens[-max(len(end.encode()) for end in ends) - 1 :]  # a token is at least one byte
        before, after = (decode_after(self._tokenizer, decoding.prompt, ids) for ids in (window[:-1], window))
        return any(after.count(end) > before.count(end) for end in ends)
