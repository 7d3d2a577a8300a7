"""From a response's reward to an advantage for each of its tokens."""

from collections.abc import Sequence
from statistics import fmean, stdev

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


def group_advantages(rewards: Sequence[float | None], eps: float) -> list[float]:
    """GRPO's: standardised within the group. Equal rewards give exactly 0, and so does a missing one."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    mean, std = fmean(known), stdev(known)
    return [0.0 if reward is None else (reward - mean) / (std + eps) for reward in rewards]


def leave_one_out(rewards: Sequence[float | None]) -> list[float]:
    """Each reward minus the mean of the group's others. It is 0 if there is no other, or for a missing one."""
    known = [reward for reward in rewards if reward is not None]
    return [0.0 if own is None else sum(own - other for other in known) / max(len(known) - 1, 1) for own in rewards]
