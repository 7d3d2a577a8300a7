"""Correlations with 95% confidence intervals, where the independent unit is the prompt."""

from collections.abc import Hashable, Sequence

import numpy as np

from nemo_aligner.commands.evaluation.figures import Figure
from nemo_aligner.commands.evaluation.intervals import Estimate, student_quantile

_MOST_GROUPS = 200
_ALMOST_ONE = 1 - 1e-12


def correlation(
    prompts: Sequence[Hashable], labels: np.ndarray, sides: Sequence[np.ndarray], by_rank: bool
) -> Figure | None:
    """Pearson's or Spearman's correlation of each side with the labels. None if any of them is constant.

    The intervals are a jackknife's, which leaves out one prompt at a time or, if there are many, one group of prompts.
    """
    numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(prompts))}
    groups = np.array([numbers[prompt] % _MOST_GROUPS for prompt in prompts])

    def measured(kept: np.ndarray) -> np.ndarray:
        columns = [_ranks(each[kept]) if by_rank else each[kept] for each in (labels, *sides)]
        return (
            np.corrcoef(columns)[0, 1:] if all(len(x) and np.ptp(x) for x in columns) else np.full(len(sides), np.nan)
        )

    if np.isnan(whole := measured(groups >= 0)).any():
        return None
    without = np.array([measured(groups != group) for group in range(groups.max() + 1)])
    # Fisher's transformation makes a correlation about normal, and keeps its interval between -1 and 1.
    centres, margins = _fisher(whole), _margin(_fisher(without))
    ends = np.tanh([centres - margins, centres + margins]).T
    estimates = [Estimate(float(value), *_ends(each, 1)) for value, each in zip(whole, ends, strict=True)]
    if len(sides) > 1:
        gap, margin = float(whole[0] - whole[1]), _margin(without[:, 0] - without[:, 1])
        estimates.append(Estimate(gap, *_ends(np.array([gap - margin, gap + margin]), 2)))
    return Figure(len(labels), len(numbers), *estimates)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]


def _fisher(correlations: np.ndarray) -> np.ndarray:
    return np.arctanh(correlations.clip(-_ALMOST_ONE, _ALMOST_ONE))


def _margin(without: np.ndarray) -> np.ndarray:
    """An interval's half-width, from the values with each group left out. NaN if one of them is."""
    freedom = max(len(without) - 1, 1)
    return student_quantile(freedom) * np.sqrt(freedom * without.var(0))


def _ends(ends: np.ndarray, most: float) -> list[float]:
    """With too few prompts to tell, an interval spans all possible values."""
    return [-most, most] if np.isnan(ends).any() else ends.clip(-most, most).tolist()
