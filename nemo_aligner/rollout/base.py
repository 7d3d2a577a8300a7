"""The interface between algorithms and whatever generates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from nemo_aligner.batch.sample import Ints, Sample, continued


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Ints
    seed: int
    """With the weights, this alone decides the response: not the rank, nor what else is in the batch."""
    max_new_tokens: int
    end_strings: tuple[str, ...] = ()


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
    @abstractmethod
    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Collective: every rank passes all the requests, and gets all the completions in their order."""

    @abstractmethod
    def sync(self) -> None:
        """Collective. Take up the policy's current weights."""
