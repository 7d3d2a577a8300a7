"""From a response's reward to an advantage for each of its tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor


def generalised_advantages(
    reward: float, penalties: Tensor, values: Tensor, discount: float, gae_lambda: float
) -> Tensor:
    """GAE over one response. `reward` falls on its last token, after which the value is 0."""
    advantages = []
    advantage = next_value = 0.0
    for penalty, value in zip(reversed(penalties.tolist()), reversed(values.tolist()), strict=True):
        delta = reward - penalty + discount * next_value - value
        advantage = delta + discount * gae_lambda * advantage
        advantages.append(advantage)
        reward, next_value = 0.0, value
    return torch.tensor(advantages[::-1])


def normalise(advantages: Sequence[Tensor]) -> list[Tensor]:
    """Zero mean and unit variance over all tokens of a rollout."""
    variance, mean = torch.var_mean(torch.cat(list(advantages)).double(), correction=0)
    return [((part - mean) * torch.rsqrt(variance + 1e-8)).float() for part in advantages]
