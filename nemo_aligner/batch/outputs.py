"""What a model returns for some samples: one entry per target, sample after sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from nemo_aligner.batch.sample import Sample

S = TypeVar("S", bound=Sample)


@dataclass(frozen=True)
class Needs:
    """What a language head must compute. A scalar head always returns its scalars."""

    temperature: float = 1.0
    entropy: bool = False


@dataclass(frozen=True)
class Outputs(Generic[S]):
    samples: Sequence[S]
    values: Tensor
    """fp32 log-probs `[targets]` from a language head, or scalars `[targets, attributes]` from a scalar head."""
    entropy: Tensor | None = None

    @property
    def lengths(self) -> list[int]:
        return [len(sample.sources) for sample in self.samples]

    def split(self, per_target: Tensor) -> Sequence[Tensor]:
        return per_target.split(self.lengths)

    def sample_means(self, per_target: Tensor) -> Tensor:
        return torch.stack([part.mean(0) for part in self.split(per_target)])

    def per_target(self, field: Callable[[S], Tensor]) -> Tensor:
        """A field that each sample holds once per target, lined up with `values`."""
        return torch.cat([field(sample) for sample in self.samples]).to(self.values.device)
