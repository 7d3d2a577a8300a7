"""The interface between algorithms and whatever generates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_aligner.batch.sample import Ints, Sample, continued
from nemo_aligner.engine.base import Engine


@dataclass(frozen=True)
class Sampling:
    """How a token is chosen. `SamplingParams` describes the fields."""

    use_greedy: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class Stopping:
    max_new_tokens: int
    min_new_tokens: int = 1
    """The stop token counts."""
    stop_ids: tuple[int, ...] = ()
    end_strings: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Ints
    seed: int
    """With the weights, this alone decides the response: not the rank, nor what else is in the batch."""
    sampling: Sampling
    stopping: Stopping


@dataclass(frozen=True, eq=False)
class Completion:
    request: Request
    tokens: Ints
    """The new ones, with the stop token."""
    logprobs: Tensor
    """Tempered, and taken before top-k, top-p and penalties."""
    finished: bool
    """It ended by itself, and all its ids are in the tokenizer's vocabulary."""
    version: int
    """Of the weights that sampled it."""

    def sample(self) -> Sample:
        return continued(self.request.prompt, self.tokens)


class Sampler(ABC):
    def __init__(self, policy: Engine) -> None:
        self.policy = policy
        self.dtype: torch.dtype = policy.dtype
        """The precision that it computes in."""
        self.version: int | None = None

    def sync(self) -> None:
        """Collective. Take up the policy's current weights."""
        if self.version != self.policy.counters.applied:
            self._load()
            self.version = self.policy.counters.applied

    @abstractmethod
    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Collective: every rank passes all the requests, and gets all the completions in their order."""

    def close(self) -> None:  # noqa: B027
        """End any process that it started."""

    @abstractmethod
    def _load(self) -> None:
        """`version` is still that of the weights before, or None the first time."""
