"""The keys under `exp_manager`: a run's folder, checkpoints and logs."""

import difflib
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from nemo_aligner.config.settings import Settings
from nemo_aligner.errors import InputError


class CheckpointSettings(Settings):
    monitor: str = "val_loss"
    """The metric that decides which checkpoints are best. If it is not logged, as without validation, newer is better.
    """
    mode: Literal["min", "max"] | None = None
    """Whether a lower or a higher `monitor` is better. Unset: `max` for accuracies and rewards, else `min`."""
    save_top_k: Annotated[int, Field(ge=-1)] = 3
    """Number of best checkpoints to keep, besides the newest. -1 keeps all. At least two are kept, in case one is
    damaged.
    """
    save_best_model: bool = False
    """Export the validated step with the best `monitor`, instead of the last step. Each new best gets a checkpoint."""
    async_save: bool = True
    """Write checkpoints in the background. Each rank then holds a copy of its share of one in host memory."""
    save_nemo_on_train_end: bool = False
    """Also write the final model as `checkpoints/NAME.nemo`; see docs/reference/checkpoints.md."""


class EarlyStoppingSettings(Settings):
    monitor: str | None = None
    """The metric that must improve. Unset: `checkpoint_callback_params.monitor`."""
    mode: Literal["min", "max"] | None = None
    """Whether a lower or a higher `monitor` is better. Unset: as for `checkpoint_callback_params`."""
    patience: PositiveInt = 10
    """Number of validations in a row without an improvement, after which the run ends."""
    min_delta: NonNegativeFloat = 0.001
    """A change must exceed this to count as an improvement."""


class Monitor(NamedTuple):
    """A metric to monitor, and which direction is better."""

    name: str
    """The metric's name, with `_` in place of `/`, as in `val_loss`."""
    sign: int
    """1 if higher is better, -1 if lower is."""

    @classmethod
    def of(cls, name: str | None, mode: str | None) -> "Monitor":
        """Build it from the `monitor` and `mode` keys of `checkpoint_callback_params`."""
        name = str(name or "val_loss").replace("/", "_")
        is_max = mode == "max" if mode else "acc" in name or "reward" in name
        return cls(name, 1 if is_max else -1)

    def among(self, metrics: Iterable[str]) -> str | None:
        """The name among `metrics` that is the monitored one, such as `val/loss`, or None."""
        return next((metric for metric in metrics if metric.replace("/", "_") == self.name), None)

    def check_logged(self, metrics: Iterable[str], section: str) -> None:
        """Refuse the `monitor` of `section` if it is not logged, once other metrics with its prefix are."""
        names = [name.replace("/", "_") for name in metrics]
        prefix = next((each for each in ("train_", "val_", "rollout_") if self.name.startswith(each)), "")
        if self.name not in names and any(name.startswith(prefix) for name in names):
            nearest = difflib.get_close_matches(self.name, names, n=1, cutoff=0)[0]
            raise InputError(f"exp_manager.{section}.monitor={self.name} is not logged. Did you mean '{nearest}'?")


class ExperimentSettings(Settings):
    explicit_log_dir: str | None = None
    """`--out`: the run's folder. Repeating the command resumes the run."""
    exp_dir: str | None = None
    """Parent of the run's folder: without `--out`, the run goes to `exp_dir/name`. Unset: a new folder under `runs/`.
    """
    name: str | None = None
    """The run's name, used for its folder and its `.nemo` archive. Unset: derived from the algorithm's name."""
    max_time_per_run: str | None = None
    """Time limit for one job, as `DD:HH:MM:SS`. After the step that passes it, the run validates, saves and exits."""
    resume_if_exists: bool = True
    """Resume from the checkpoints in the run's folder. If false, a folder that has checkpoints is refused."""
    resume_ignore_no_checkpoint: bool = True
    """Start a new run if there is no checkpoint to resume from. If false, that is an error."""
    resume_from_checkpoint: str | None = None
    """A checkpoint folder to resume from, used only if the run's own folder has no checkpoint."""
    create_checkpoint_callback: bool = True
    """Write checkpoints. If false, the run cannot be resumed, and exports its model even if it stops early."""
    checkpoint_callback_params: CheckpointSettings = CheckpointSettings()
    create_early_stopping_callback: bool = False
    """End the run and export its model when a metric stops improving; see `early_stopping_callback_params`."""
    early_stopping_callback_params: EarlyStoppingSettings = EarlyStoppingSettings()
    export_dtype: Literal["float32", "bfloat16"] | None = None
    """The dtype of the exported weights in `model/`. Unset: the precision that the run computed in."""
    create_tensorboard_logger: bool = True
    """Log to TensorBoard, under `tensorboard/` in the run's folder."""
    create_wandb_logger: bool = False
    """Log to Weights & Biases. Needs the `wandb` extra."""
    wandb_logger_kwargs: dict[str, Any] = {}  # noqa: RUF012
    """Arguments of Lightning's `WandbLogger`, such as `project`, `name` and `offline`. Others go to `wandb.init`."""

    @field_validator("max_time_per_run")
    @classmethod
    def _is_duration(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"\d+:\d+:\d+:\d+", value):
            raise ValueError("must be DD:HH:MM:SS, in quotes in a YAML file, such as '00:03:45:00'")
        return value

    @model_validator(mode="after")
    def _can_keep_the_best(self) -> "ExperimentSettings":
        if self.checkpoint_callback_params.save_best_model and not self.create_checkpoint_callback:
            raise ValueError("save_best_model exports from a checkpoint, so it needs create_checkpoint_callback=true")
        return self

    def unused(self) -> tuple[str, ...]:
        return () if self.create_early_stopping_callback else ("early_stopping_callback_params",)

    def checkpoint_monitor(self) -> Monitor:
        return Monitor.of(self.checkpoint_callback_params.monitor, self.checkpoint_callback_params.mode)

    def early_stopping_monitor(self) -> Monitor:
        own, shared = self.early_stopping_callback_params, self.checkpoint_callback_params
        name = Monitor.of(own.monitor or shared.monitor, None).name
        return Monitor.of(name, own.mode or (shared.mode if name == self.checkpoint_monitor().name else None))

    def check_monitors(self, metrics: Iterable[str]) -> None:
        self.checkpoint_monitor().check_logged(metrics, "checkpoint_callback_params")
        if self.create_early_stopping_callback:
            self.early_stopping_monitor().check_logged(metrics, "early_stopping_callback_params")

    def time_limit(self) -> float:
        if self.max_time_per_run is None:
            return float("inf")
        days, hours, minutes, seconds = map(int, self.max_time_per_run.split(":"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
