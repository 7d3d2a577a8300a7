"""One token sequence, and where the model's outputs are wanted in it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """A loss that needs more per sample (labels, advantages) declares a subclass with those fields."""

    tokens: Ints
    sources: Ints
    """Ascending positions whose outputs are wanted. The language head at position t scores token t + 1."""
    pair: int | None = None
    """Samples with the same id are never split between micro-batches."""

    @property
    def inputs(self) -> Ints:
        """The tokens that have to go through the model: nothing after the last source matters."""
        return self.tokens[: self.sources[-1] + 1]


def ints(values: object) -> Ints:
    return np.asarray(values, dtype=np.int32)


def common_prefix(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
