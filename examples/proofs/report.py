"""The table of results, and the picture of reward against KL."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from statistics import fmean, stdev

from examples.proofs.sentiment import KL, POSITIVE
from examples.proofs.trial import Metrics

Results = Mapping[str, Sequence[Metrics]]
"""Each recipe's result for every seed."""


def _mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    return fmean(values), stdev(values) / len(values) ** 0.5


def change(before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
    """The mean change and its standard error, paired by item. It covers the held-out items, and not the training."""
    return _mean_and_error([new - old for old, new in zip(before, after, strict=True)])


def table(results: Results) -> str:
    lines = ["| Recipe | Metric | Before | After | Change |", "|---|---|--:|--:|--:|"]
    for recipe, seeds in results.items():
        for metric in seeds[0]:
            values = [seed[metric] for seed in seeds]
            before, after = (", ".join(f"{fmean(each[side]):z.2f}" for each in values) for side in (0, 1))
            changes = ", ".join("{:+z.3f} ± {:.3f}".format(*change(*each)) for each in values)
            lines.append(f"| `{recipe}` | {metric} | {before} | {after} | {changes} |")
    return "\n".join(lines)


def plot(results: Results, path: Path) -> None:
    """One point for each sentiment recipe and seed, with bars of one standard error."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, start = figure.subplots(), []
    shown = {recipe: seeds for recipe, seeds in results.items() if KL in seeds[0]}
    for (recipe, seeds), marker in zip(shown.items(), cycle("osD^vP*X<>"), strict=False):
        (x, x_error), (y, y_error) = (
            zip(*(_mean_and_error(seed[metric][1]) for seed in seeds), strict=True) for metric in (KL, POSITIVE)
        )
        axes.errorbar(x, y, y_error, x_error, fmt=marker, elinewidth=0.6, label=recipe)
        start += [fmean(seed[POSITIVE][0]) for seed in seeds]
    if start:
        axes.plot(0, fmean(start), "k+", markersize=10, label="before training")
    axes.set(xlabel="KL from the start model, nats per response", ylabel="Share of held-out continuations positive")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", ncols=3)
    figure.savefig(path, dpi=110)
