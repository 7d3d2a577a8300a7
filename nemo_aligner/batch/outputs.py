"""What a model returns for some samples: one entry per target, sample after sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from nemo_aligner.batch.device import to_device
from nemo_aligner.batch.sample import Sample

S = TypeVar("S", bound=Sample)


@dataclass(frozen=True)
class Likeliest:
    """The model's own likeliest tokens at each target, in descending order."""

    count: int
    below: int
    """Ids from here on are passed over, such as the rows that pad an embedding."""


@dataclass(frozen=True)
class Needs:
    """What a language head must compute. A scalar head always returns its scalars."""

    temperature: float = 1.0
    entropy: bool = False
    candidates: Likeliest | Callable[[Any], Tensor] | None = None
    """Further tokens to score at each target. A function gives a sample's ids, as `[targets, k]`."""


@dataclass(frozen=True)
class Outputs(Generic[S]):
    samples: Sequence[S]
    values: Tensor
    """fp32 log-probs `[targets]` from a language head, or scalars `[targets, attributes]` from a scalar head."""
    entropy: Tensor | None = None
    candidate_logprobs: Tensor | None = None
    candidate_ids: Tensor | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The fields that hold an entry per target."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def lengths(self) -> list[int]:
        return [len(sample.sources) for sample in self.samples]

    def split(self, per_target: Tensor) -> Sequence[Tensor]:
        return per_target.split(self.lengths)

    def sample_sums(self, per_target: Tensor) -> Tensor:
        """In fp64, since two long sums of log-probs are compared by their small difference."""
        return torch.stack([part.sum(0) for part in self.split(per_target.double())])

    def sample_means(self, per_target: Tensor) -> Tensor:
        return torch.stack([part.mean(0) for part in self.split(per_target)])

    def per_sample(self, field: Callable[[S], float | list[float]]) -> Tensor:
        return to_device(torch.tensor(list(map(field, self.samples)), dtype=torch.float64), self.values.device)

    def per_target(self, field: Callable[[S], Any]) -> Tensor:
        """A field that each sample holds once per target, lined up with `values`."""
        return to_device(torch.cat([field(sample) for sample in self.samples]), self.values.device)
