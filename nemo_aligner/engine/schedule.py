"""The learning rate of each update."""

import math

from nemo_aligner.console import log
from nemo_aligner.engine.settings import OptimizerSettings


class Schedule:
    """Linear warm-up and then a decay, or a constant rate if `optim.sched` is unset.

    `CosineAnnealing` has NeMo's rates and our defaults. The other schedules have Transformers' rates and defaults.
    """

    def __init__(self, settings: OptimizerSettings, updates: int) -> None:
        assert settings.lr is not None, "see with_learning_rate"
        self.peak, self.shape = settings.lr, settings.sched
        if self.shape is None:
            return
        updates = self.shape.max_steps or updates
        warmup, floor = self.shape.warmup_steps, self.shape.min_lr
        if self.shape.warmup_ratio is not None:
            warmup = math.ceil(updates * self.shape.warmup_ratio)
        self.is_nemos = self.shape.name == "CosineAnnealing"
        usual_warmup, usual_floor = (min(10, math.ceil(updates / 10)), self.peak / 10) if self.is_nemos else (0, 0.0)
        self.warmup = usual_warmup if warmup is None else warmup
        self.floor = usual_floor if floor is None else floor
        self.decay = updates - self.warmup - self.shape.constant_steps
        if self.shape.constant_steps and self.decay <= 0 and self.shape.decays:
            log.warning(
                "optim.sched.constant_steps=%d leaves no decay in a run of %d updates: the rate drops to min_lr "
                "right after warm-up. Set it to 0",
                self.shape.constant_steps,
                updates,
            )

    def rate(self, update: int) -> float:
        """The learning rate of update number `update`, counted from 1."""
        if self.shape is None:
            return self.peak
        step = update if self.is_nemos else update - 1
        if update <= self.warmup:
            lead = 1 if self.is_nemos and not self.shape.constant_steps else 0
            return self.peak * (step + lead) / (self.warmup + lead)
        if not self.shape.decays:
            return self.peak
        progress = min((step - self.warmup) / self.decay, 1.0) if self.decay > 0 else 1.0
        left = 1 - progress if self.shape.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.floor + (self.peak - self.floor) * left
