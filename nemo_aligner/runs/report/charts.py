"""Which curves share a chart, which charts come first, and where each point is drawn."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nemo_aligner.runs.report.curve import Curve, Point
from nemo_aligner.runs.report.logged_run import LoggedRun
from nemo_aligner.runs.report.numbers import figure, round_numbers

COLOURS = 8
"""The number of series colours that the style sheet defines."""
_MOST_DOTS = 24
_COUNTERS = ("consumed_samples", "epoch", "optim_step")

_LEADING_ONLINE = {
    "rewards": "Reward",
    "init_policy_kl": "KL from the start model",
    "generation_length": "Response length",
    "entropy": "Entropy",
    "fraction_of_flat_groups": "Groups with equal rewards",
    "critic_loss": "Critic's loss",
    "expert_loss": "Loss on the expert's rows",
    "fraction_of_samples_properly_ended": "Responses that finish",
}
_LEADING_OFFLINE = {
    "distance": "Distance",
    "loss": "Loss",
    "acc": "Accuracy",
    "kd_loss": "KL from the teacher",
    "rewards_margin": "Reward margin",
    "rewards_chosen_mean": "Reward of chosen answers",
    "rewards_rejected_mean": "Reward of rejected answers",
    "rewards_actual_mean": "Reward of the data's answers",
    "rewards_generated_mean": "Reward of generated answers",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
}


def split_name(name: str) -> tuple[str, str]:
    """Split a metric's name into its split and the rest.

    `val/other/loss` gives (`val/other`, `loss`), but `val/rewards/math` gives (`val`, `rewards/math`).
    """
    parts = name.split("/")
    length = 2 if len(parts) > 2 and parts[0] == "val" and parts[1] != "rewards" else min(1, len(parts) - 1)
    return "/".join(parts[:length]), "/".join(parts[length:])


@dataclass(frozen=True)
class Series:
    """One curve in a chart, with its label and colour."""

    run: int
    label: str
    colour: int
    is_validation: bool
    curve: Curve

    @property
    def readings(self) -> str:
        """The points as JSON, for the script that shows the values under the pointer."""
        rows = [[point.first_step, point.last_step, figure(point.mean)] for point in self.curve.points]
        return json.dumps([row[1:] if row[0] == row[1] else row for row in rows], separators=(",", ":"))


class Axis(NamedTuple):
    """Maps values to percentages of the plot's size, so that the plot stretches to any width while text does not."""

    start: float
    end: float

    def place(self, value: float) -> float:
        return round(100 * (value - self.start) / (self.end - self.start), 2)


class Chart:
    """One metric's series, with the axes and SVG paths that draw them."""

    def __init__(self, name: str, title: str, series: Sequence[Series], last_step: int) -> None:
        self.name, self.title, self.series = name, title, series
        low, high = min(each.curve.lowest.value for each in series), max(each.curve.highest.value for each in series)
        self.is_constant = low == high and any(each.curve.count > 1 for each in series)
        size = max(abs(low), abs(high))
        if name.startswith("fraction_") or size < 1e-100:
            low, high = min(low, 0), max(high, 1)
        margin = 0.06 * (high - low if high - low > 1e-6 * size else size)
        self.x, self.y = Axis(0, max(last_step, 1)), Axis(high + margin, low - margin)

    def x_ticks(self) -> list[tuple[float, str]]:
        steps = round_numbers(*self.x, smallest_spacing=1)
        return [(self.x.place(step), f"{step / 1000:g}k" if step >= 1000 else figure(step)) for step in steps]

    def y_ticks(self) -> list[tuple[float, str]]:
        values = round_numbers(self.y.end, self.y.start)
        digits = next((n for n in range(4, 9) if len({figure(each, n) for each in values}) == len(values)), 9)
        return [(self.y.place(value), figure(value, digits, max(values, key=abs))) for value in values]

    def line(self, curve: Curve) -> str:
        return "".join(self._path([(p.step, p.mean) for p in points]) for points in curve.stretches())

    def band(self, curve: Curve) -> str:
        """The SVG path of the band between the minimum and maximum of points that merge several steps."""
        return "".join(
            self._path([*((p.step, p.high) for p in points), *((p.step, p.low) for p in reversed(points))]) + "Z"
            for points in curve.stretches()
            if any(point.low < point.high for point in points)
        )

    def dots(self, series: Series) -> list[Point]:
        """The points to draw as dots: all of a short validation curve, or else isolated ones, which have no line."""
        if series.is_validation and len(series.curve.points) <= _MOST_DOTS:
            return series.curve.points
        return [points[0] for points in series.curve.stretches() if len(points) == 1]

    def _path(self, corners: Sequence[tuple[float, float]]) -> str:
        return "M" + " ".join(f"{self.x.place(step):g},{self.y.place(value):.1f}" for step, value in corners)


class Charts(NamedTuple):
    leading: list[Chart]
    others: list[Chart]
    constant: list[Chart]


def make_charts(runs: Sequence[LoggedRun]) -> Charts:
    """Group the runs' curves into charts by metric. One run gets a colour per split; several get one per run."""
    series: dict[str, list[Series]] = defaultdict(list)
    splits = ["train", "val"]
    for number, run in enumerate(runs):
        for full_name, curve in sorted(run.curves.items()):
            split, name = split_name(full_name)
            if name in (*_COUNTERS, "time") or name.startswith("time_"):
                continue
            is_validation = split.partition("/")[0] == "val"
            if is_validation and split not in splits:
                splits.append(split)
            colour = number if len(runs) > 1 else splits.index(split) if is_validation else 0
            label = f"{run.name} {split}" if len(runs) > 1 else split
            series[name].append(Series(number, label, colour % COLOURS, is_validation, curve))

    titles: dict[str, str] = {}
    for run in runs:
        titles |= _LEADING_ONLINE if "rollout/rollout_size" in run.curves else _LEADING_OFFLINE
    # Also lead with validation-only metrics and individual rewards, since the user asked for those.
    for name, each in series.items():
        if name.startswith("rewards/") or (all(one.is_validation for one in each) and name not in titles):
            titles[name] = name
    last_step = max(run.step for run in runs)
    leading = [Chart(name, title, series[name], last_step) for name, title in titles.items() if name in series]
    rest = [Chart(name, name, each, last_step) for name, each in sorted(series.items()) if name not in titles]
    return Charts(leading, [each for each in rest if not each.is_constant], [each for each in rest if each.is_constant])
