"""The default learning rate, by the method, the model's size and LoRA. docs/start/runs.md gives the sources."""

import math
from typing import NamedTuple, TypeVar

from nemo_aligner.engine.settings import EngineSettings
from nemo_aligner.models.info import ModelInfo

_SMALL, _LARGE = 150e6, 8e9
_DECLINE_BEYOND_LARGE = 0.4
_LORA_FACTOR = 10

E = TypeVar("E", bound=EngineSettings)


class DefaultRates(NamedTuple):
    """A method's default peak learning rates at two model sizes. Sizes in between are interpolated log-log."""

    small: float
    """The rate for full training of up to 150 million parameters. LoRA uses ten times this."""
    large: float
    """The rate for full training of 8 billion parameters. Larger models use less."""
    large_lora: float
    """The rate for LoRA on 8 billion parameters or more."""

    def rate(self, parameters: int, has_lora: bool) -> float:
        small, large = (self.small * _LORA_FACTOR, self.large_lora) if has_lora else (self.small, self.large)
        way = math.log(min(max(parameters, _SMALL), _LARGE) / _SMALL) / math.log(_LARGE / _SMALL)
        beyond = 1 if has_lora else max(parameters / _LARGE, 1) ** -_DECLINE_BEYOND_LARGE
        return float(f"{small * (large / small) ** way * beyond:.1e}")


SUPERVISED = DefaultRates(3e-5, 5e-6, 3e-4)
REWARD_MODEL = DefaultRates(3e-5, 3e-6, 3e-5)
PREFERENCE = DefaultRates(2e-5, 5e-7, 5e-6)
ONLINE = DefaultRates(2e-5, 1e-6, 1e-5)
CRITIC = DefaultRates(1e-5, 3e-6, 3e-5)


def with_learning_rate(settings: E, rates: DefaultRates, model: ModelInfo) -> E:
    """`settings` with the default learning rate filled in, if `optim.lr` was unset."""
    if settings.optim.lr is not None:
        return settings
    rate = rates.rate(model.parameters, settings.peft.peft_scheme == "lora")
    return settings.model_copy(update={"optim": settings.optim.model_copy(update={"lr": rate})})
