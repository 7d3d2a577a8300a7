"""A progress bar in a terminal, and a line per step in a log file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from nemo_aligner.console import log
from nemo_aligner.losses.base import Metrics

_SHOWN = {
    "train/loss": "loss {:.4f}",
    "train/acc": "acc {:.2f}",
    "train/rewards_chosen_mean": "chosen {:+.2f}",
    "train/rewards_rejected_mean": "rejected {:+.2f}",
    "rollout/rewards": "reward {:.3f}",
    "rollout/fraction_of_flat_groups": "flat {:.0%}",
    "train/init_policy_kl": "KL {:.3f}",
    "train/tokens_per_second": "{:,.0f} tokens/s",
}


@contextmanager
def progress(name: str, first: int, total: int, visible: bool) -> Iterator[Callable[[int, Metrics], None]]:
    """Show progress from step `first` to `total`. Yields the function to call after each step."""
    console = Console(stderr=True)
    columns = (
        TextColumn(name + " {task.completed}/{task.total}"),
        BarColumn(bar_width=12),
        TextColumn("{task.description}", table_column=Column(no_wrap=False)),
    )
    bar = Progress(*columns, console=console, redirect_stdout=False, disable=not (visible and console.is_terminal))
    task = bar.add_task("", total=total, completed=first)
    started = time.monotonic()

    def advance(step: int, metrics: Metrics) -> None:
        left = timedelta(seconds=round((time.monotonic() - started) / (step - first) * (total - step)))
        text = "  ".join(
            [*(form.format(metrics[key]) for key, form in _SHOWN.items() if key in metrics), f"{left} left"]
        )
        bar.update(task, completed=step, description=text)
        if bar.disable:
            log.info("%s %d/%d  %s", name, step, total, text)

    with bar:
        yield advance
