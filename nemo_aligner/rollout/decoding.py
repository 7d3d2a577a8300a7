"""One response while it is being written, and the rule that ends it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nemo_aligner.data.tokens import decode_after
from nemo_aligner.rollout.base import Request


@dataclass(eq=False)
class Decoding:
    index: int
    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False

    def __post_init__(self) -> None:
        self.generator = np.random.default_rng(self.request.seed)
        self.prompt: list[int] = self.request.prompt.tolist()

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def done(self) -> bool:
        return self.stopped or len(self.tokens) >= self.request.max_new_tokens


class StopRule:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int], min_length: int) -> None:
        self._tokenizer, self.stop_ids, self._min_length = tokenizer, stop_ids, min_length
        self._known_ids = len(tokenizer)

    def may_stop(self, new_tokens: int) -> bool:
        return new_tokens >= self._min_length

    def stops(self, decoding: Decoding) -> bool:
        """Whether the newest token is a stop token, or completes an end string."""
        tokens, ends = decoding.tokens, decoding.request.end_strings
        if not self.may_stop(len(tokens)):
            return False
        if tokens[-1] in self.stop_ids:
            return True
        if not ends:
            return False
        window = tokens[-max(len(end.encode()) for end in ends) - 1 :]  # a token is at least one byte
        before, after = (decode_after(self._tokenizer, decoding.prompt, ids) for ids in (window[:-1], window))
        return any(after.count(end) > before.count(end) for end in ends)

    def finished(self, decoding: Decoding) -> bool:
        return decoding.stopped and max(decoding.tokens) < self._known_ids
