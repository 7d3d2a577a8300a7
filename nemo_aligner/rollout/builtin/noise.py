"""Random numbers that are made on the device, yet are the same on every device: one SplitMix64 stream per response."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed integers. PyTorch's products wrap around.
_STEP, _FIRST, _SECOND = (x - (1 << 64) for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def first_states(seeds: Iterable[int]) -> Tensor:
    """A stream's state for each seed, on the host. Close seeds give unrelated streams."""
    states = [np.random.SeedSequence(seed).generate_state(1, np.uint64) for seed in seeds]
    return torch.from_numpy(np.concatenate(states).view(np.int64))


def _shifted(x: Tensor, bits: int) -> Tensor:
    """`x >> bits` as for unsigned integers."""
    return (x >> bits).bitwise_and_((1 << (64 - bits)) - 1)


def random_bits(states: Tensor, count: int) -> Tensor:
    """The next `count` 64-bit numbers of each stream. It advances `states` in place."""
    x = states[:, None] + torch.arange(1, count + 1, device=states.device).mul_(_STEP)
    states.copy_(x[:, -1])
    x.bitwise_xor_(_shifted(x, 30)).mul_(_FIRST)
    x.bitwise_xor_(_shifted(x, 27)).mul_(_SECOND)
    return x.bitwise_xor_(_shifted(x, 31))


def gumbel_noise(states: Tensor, count: int) -> Tensor:
    uniform = _shifted(random_bits(states, count), 12).double().add_(0.5).mul_(2.0**-52)
    return uniform.log_().neg_().log_().neg_().float()
