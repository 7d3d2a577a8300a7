"""NumPy's random numbers, made on the device: `default_rng(seed).gumbel` for many seeds at once.

NumPy's generator is PCG64. A step turns its 128-bit state s into `_MULTIPLIER * s + increment`, and its output mixes
the bits of the new state. Every later state is linear in s and the increment, so one matrix product gives them all.
"""

import functools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from nemo_aligner.batch.device import to_device

_MULTIPLIER, _MODULUS = 0x2360ED051FC65DA44385DF649FCCF645, 1 << 128


def _words(numbers: Iterable[int], dtype: str) -> np.ndarray:
    """128-bit numbers as rows of shorter ones, lowest first."""
    data = b"".join((each % _MODULUS).to_bytes(16, "little") for each in numbers)
    return np.frombuffer(data, dtype).reshape(len(data) // 16, -1).copy()


def first_states(seeds: Iterable[int]) -> Tensor:
    """`[seeds, 4]`, on the host: the two halves of each stream's state, and then those of its increment."""
    streams = [np.random.PCG64(seed).state["state"] for seed in seeds]
    return torch.from_numpy(_words((each[x] for each in streams for x in ("state", "inc")), "<i8")).view(-1, 4)


@functools.cache
def _jumps(count: int, device: torch.device) -> Tensor:
    """`[32, 4 x count]`: what each byte of a stream's row adds to the four 32-bit words of its next `count` states."""
    factors = [(1, 0)]
    for _ in range(count):
        factors.append((factors[-1][0] * _MULTIPLIER % _MODULUS, (factors[-1][1] * _MULTIPLIER + 1) % _MODULUS))
    shifted = (pair[side] << 8 * byte for side in range(2) for byte in range(16) for pair in factors[1:])
    return to_device(torch.from_numpy(_words(shifted, "<u4").astype(float)).view(32, count, 4).mT.flatten(1), device)


def gumbel_noise(states: Tensor, count: int) -> Tensor:
    """The next `count` numbers of each stream. It advances `states` in place."""
    sums = states.view(torch.uint8).double() @ _jumps(count, states.device)  # they stay below 2^53, and so are exact
    first, second, third, fourth = sums.long().split(count, 1)
    low, carry = first + (second << 32), (second + (first >> 32)) >> 32
    high = (third + carry).add_(fourth << 32)
    states[:, :2] = torch.stack([low[:, -1], high[:, -1]], 1)
    # The output is `high ^ low`, rotated right by the top 6 bits. Its own top 53 make a uniform number.
    mixed, turn = high ^ low, (high >> 58) & 63
    rotated = (mixed >> turn) ^ ((mixed ^ (mixed >> 63)) << (63 - turn) << 1)  # the xor undoes the sign's copies
    uniform = ((rotated >> 11) & ((1 << 53) - 1)).clamp_(min=1).double().mul_(-(2.0**-53)).add_(1)
    return uniform.log_().neg_().log_().neg_().float()
