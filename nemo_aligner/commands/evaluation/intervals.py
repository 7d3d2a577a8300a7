"""Means with 95% confidence intervals, where the independent unit is the prompt and not the row."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_Z = NormalDist().inv_cdf(0.975)
# for 1 to 4 degrees of freedom, where the series is too rough
_FIRST_QUANTILES = (12.706205, 4.302653, 3.182446, 2.776445)

Bounds = tuple[float, float]
UNBOUNDED, NOT_NEGATIVE, SHARE = (-np.inf, np.inf), (0.0, np.inf), (0.0, 1.0)


class Observation(NamedTuple):
    """One measurement, and the prompt that it belongs to."""

    prompt: Hashable
    total: float
    weight: float = 1.0
    """The number of units that `total` sums over, such as an answer's tokens."""


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% confidence interval."""

    value: float
    low: float | None
    high: float | None
    """The interval's upper end. Both ends are None if there is only one prompt and the value is no proportion."""


def estimate(observations: Iterable[Observation], bounds: Bounds = UNBOUNDED) -> Estimate:
    """Estimate sum(totals) / sum(weights). The interval stays within `bounds`.

    Two finite bounds mean a proportion, or a difference of proportions.
    """
    by_prompt: dict[Hashable, np.ndarray] = {}
    for prompt, *numbers in observations:
        by_prompt[prompt] = by_prompt.get(prompt, 0.0) + np.array(numbers, dtype=np.float64)
    totals, weights = np.array(list(by_prompt.values())).T
    value = float(totals.sum() / weights.sum())
    if np.isfinite(bounds).all():
        return Estimate(value, *_agresti_coull(totals, weights, bounds))
    if len(totals) == 1:
        return Estimate(value, None, None)
    return Estimate(value, *np.clip(_jackknife(totals, weights), *bounds).tolist())


def student_quantile(freedom: int) -> float:
    """The 97.5% quantile of Student's t distribution, by the Cornish-Fisher series."""
    if freedom <= len(_FIRST_QUANTILES):
        return _FIRST_QUANTILES[freedom - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def _jackknife(totals: np.ndarray, weights: np.ndarray) -> Bounds:
    """A Student's t interval, with the standard error from leaving out one prompt at a time.

    Alone it is too short on the side of a long tail, as lengths and KL have, so Hall's transformation widens that side.
    """
    count, value = len(totals), totals.sum() / weights.sum()
    without = (totals.sum() - totals) / (weights.sum() - weights)
    influence = without.mean() - without
    error, quantile = np.sqrt((count - 1) * (influence**2).mean()), student_quantile(count - 1)
    below = above = quantile
    if error and abs(skew := (influence**3).sum() / (influence**2).sum() ** 1.5) > 1e-6:
        limits = 3 / skew * (np.cbrt(1 + skew * (np.array([quantile, -quantile]) - skew / 6)) - 1)
        below, above = max(quantile, limits[0]), max(quantile, -limits[1])
    return float(value - below * error), float(value + above * error)


def _agresti_coull(totals: np.ndarray, weights: np.ndarray, bounds: Bounds) -> Bounds:
    """A normal interval after adding about two pseudo-prompts at each bound, so it has width even if all rows agree."""
    size = (weights**2).sum() / weights.sum()
    repeats = np.append(np.ones(len(totals)), [_Z**2 / 2] * 2)
    totals, weights = np.append(totals, size * np.array(bounds)), np.append(weights, [size] * 2)
    centre = repeats @ totals / (repeats @ weights)
    margin = _Z * np.sqrt(repeats @ (totals - centre * weights) ** 2) / (repeats @ weights)
    return float(max(centre - margin, bounds[0])), float(min(centre + margin, bounds[1]))
