"""PPO's critic: its settings, its interface, and the implementation that trains in the same process."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from nemo_aligner.batch.sample import Sample
from nemo_aligner.engine.base import Engine
from nemo_aligner.engine.settings import EngineSettings
from nemo_aligner.errors import InputError
from nemo_aligner.losses.base import Metrics, mean_of
from nemo_aligner.losses.ppo import ClippedValueLoss, ValueSample, ValueScale
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.remote.critic import CRITIC_PLACE
from nemo_aligner.rewards.base import MergeSettings, Standardization


class CriticSettings(EngineSettings):
    """The keys under `critic`. PPO's reward models use the same parallel layout."""

    loss_clip_val: float = 0.2
    """Clip range of the value loss: how far a value may move from the rollout's. 0 or less turns clipping off."""
    offload_adam_states: bool = False
    """Keep AdamW's moments in host memory, except while the critic trains."""
    reward_standardization: Standardization = Standardization()
    regression: MergeSettings = MergeSettings()


class Critic(Protocol):
    """What PPO needs from a value model, local or remote. Every method is collective."""

    def values(self, samples: Divided[Sample]) -> Divided[Tensor]:
        """The standardised value at each position in each sample's `sources`: one per response token."""

    def train(self, samples: Divided[ValueSample | None], passes: int) -> Callable[[], Metrics]:
        """Start these passes, each with one update per global batch. Returns a function that waits for mean metrics.

        A None in `samples` takes up a place in its batch, but is not trained on.
        """

    def save(self, run_folder: Path, step: int, kept: Sequence[int]) -> None:
        """Save any critic state that the run's own checkpoint does not hold."""
        return

    def saved_tensors(self) -> dict[str, Tensor]: ...

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Restore the state that `saved_tensors` returned, or the initial state if `saved` is empty."""


class LocalCritic(Critic):
    """A critic that trains on the run's own ranks."""

    def __init__(self, engine: Engine, settings: CriticSettings, scale: ValueScale) -> None:
        self.engine, self._batch_size, self._scale = engine, settings.global_batch_size, scale
        self._loss = ClippedValueLoss(settings.loss_clip_val, scale)
        self._offloads, self._between_updates = settings.offload_adam_states, ExitStack()
        self._offload()

    def _offload(self) -> None:
        self._between_updates.enter_context(self.engine.offloaded(self._offloads))

    def values(self, samples: Divided[Sample]) -> Divided[Tensor]:
        return self.engine.forward_each(samples).map(lambda outputs: self._scale(outputs.values))

    def updates(self, samples: Divided[ValueSample | None], passes: int = 1) -> list[Metrics]:
        self._between_updates.close()
        updates = [self.engine.update(batch, self._loss) for batch in samples.batches(self._batch_size) * passes]
        self._offload()
        return updates

    def train(self, samples: Divided[ValueSample | None], passes: int) -> Callable[[], Metrics]:
        metrics = mean_of(self.updates(samples, passes), samples.batches(self._batch_size) * passes)
        return lambda: metrics

    def saved_tensors(self) -> dict[str, Tensor]:
        return {CRITIC_PLACE: torch.zeros(0)}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        if len(saved.get(CRITIC_PLACE, ())):
            raise InputError("this run's critic is on a server; to resume it, set remote_critic_rm.critic.ip and port")
