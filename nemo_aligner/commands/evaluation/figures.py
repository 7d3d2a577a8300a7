"""An evaluation's result, and its formatting as a table or as JSON."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Any

from nemo_aligner.commands.evaluation.intervals import UNBOUNDED, Bounds, Estimate, Observation, estimate
from nemo_aligner.runs.outputs import Line

ROLES = ("model", "base")

# Each figure's label and number format, in the order of printing. A name can end in `/attribute` or `@k`.
_SHOWN = {
    "loss": ("loss per answer token", ".4f"),
    "likelihood_accuracy": ("chosen is likelier", ".1%"),
    "preference_accuracy": ("preference accuracy", ".1%"),
    "ranking_accuracy": ("ranking accuracy", ".1%"),
    "mse": ("squared error", ".4f"),
    "mae": ("absolute error", ".4f"),
    "pearson": ("Pearson's r", ".3f"),
    "spearman": ("Spearman's rho", ".3f"),
    "reward": ("reward", ".4f"),
    "win_rate": ("win rate", ".1%"),
    "pass": ("pass", ".1%"),
    "length": ("response tokens", ".1f"),
    "finished": ("finished", ".1%"),
    "turns": ("turns", ".2f"),
    "tool_calls": ("tool calls", ".2f"),
    "tool_failures": ("failed calls", ".2f"),
    "cut_short": ("episodes cut short", ".1%"),
    "kl": ("KL per response", ".3f"),
    "kl_per_token": ("KL per token", ".4f"),
}


@dataclass(frozen=True)
class Figure:
    """One metric's estimate for the model and, if there is a base, for the base and their difference."""

    count: int
    """The number of answers, pairs or responses that were measured."""
    prompts: int
    model: Estimate
    base: Estimate | None = None
    difference: Estimate | None = None
    """The model's value minus the base's, paired by prompt."""

    @classmethod
    def of(cls, sides: Sequence[Sequence[Observation]], bounds: Bounds = UNBOUNDED) -> "Figure":
        """Estimate a figure. `sides` has the model's observations, then any base's, with equal order and weights."""
        estimates = [estimate(side, bounds) for side in sides]
        if len(sides) > 1:
            gaps = [own._replace(total=own.total - other.total) for own, other in zip(*sides, strict=True)]
            estimates.append(estimate(gaps, (bounds[0] - bounds[1], bounds[1] - bounds[0])))
        return cls(len(sides[0]), len({each.prompt for each in sides[0]}), *estimates)


def win(own: float, other: float) -> float:
    """1 if `own` is higher, 0 if `other` is, and 0.5 for a tie."""
    return 0.5 if own == other else float(own > other)


@dataclass
class Evaluation:
    """The result of `evaluate`: figures with confidence intervals, and per-row details. `str()` gives a table."""

    model: str
    base: str | None
    input: str
    figures: dict[str, Figure] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Caveats that are printed below the table."""
    rows: list[Line] = field(default_factory=list, repr=False)
    """The per-row details that `--output` writes."""
    base_adapter: str | None = None
    """The PEFT adapter that is part of the base, if any."""

    def add(self, name: str, sides: Sequence[Sequence[Observation]], bounds: Bounds = UNBOUNDED) -> None:
        if sides and sides[0]:
            self.figures[name] = Figure.of(sides, bounds)

    def summary(self) -> dict[str, Any]:
        """The result as the JSON object that `--json` prints."""
        figures = {name: asdict(figure) for name, figure in self.figures.items()}
        base = {"base": self.base} | ({"base_adapter": self.base_adapter} if self.base_adapter else {})
        return {"model": self.model, **base, "input": self.input, "figures": figures, "notes": self.notes}

    def __str__(self) -> str:
        table = [["", "n", "model", "base", "difference"]]
        for (kind, (label, form)), (name, figure) in product(_SHOWN.items(), self.figures.items()):
            if re.split("[/@]", name)[0] == kind:
                estimates = (_cell(figure.model, form), _cell(figure.base, form), _cell(figure.difference, f"+{form}"))
                table.append([label + name.removeprefix(kind).replace("/", ": "), str(figure.count), *estimates])
        table = [row if self.base else row[:3] for row in table]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        base = f"{self.base} with the adapter {self.base_adapter}" if self.base_adapter else self.base
        names = {"model": self.model, "base": base, "rows": self.input}
        return "\n".join(
            [
                *(f"{role:6} {name}" for role, name in names.items() if name),
                "",
                *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table),
                "",
                "In brackets: 95% confidence intervals over prompts. A tie counts as half.",
                *self.notes,
            ]
        )


def _cell(found: Estimate | None, form: str) -> str:
    if found is None:
        return ""
    interval = "one prompt" if found.low is None else f"{found.low:{form}}, {found.high:{form}}"
    return f"{found.value:{form}} [{interval}]"
