"""The keys of `eval`."""

from pydantic import NonNegativeInt, PositiveInt, field_validator, model_validator

from nemo_aligner.commands.language_model import LanguageModelSettings, LanguageSettings
from nemo_aligner.config.settings import Settings
from nemo_aligner.remote.settings import ClientSettings
from nemo_aligner.rewards.base import RewardSettings
from nemo_aligner.rollout.settings import EpisodeSettings


class ComparisonSettings(Settings):
    base_model: str | None = None
    """`--base`: the model to compare with. Unset: the one that `--model`'s run started from. `''` compares with none.
    """
    base_adapter: str | None = None
    """A PEFT adapter to apply to the base. Unset: without `--base`, the one that the run started from, if any."""
    num_responses: NonNegativeInt = 1
    """Number of responses that each model samples per row. 0 skips rewards, lengths and KL, the slowest figures."""
    max_rows: PositiveInt | None = None
    """Evaluate only this many rows, from the start of the data. Unset: all."""
    pass_at_k: list[PositiveInt] = []  # noqa: RUF012
    """The values of k for pass@k, such as `[1,10]`. Unset: `num_responses` and the powers of 2 below it."""
    pass_reward: float | None = None
    """The lowest reward that passes. Unset: 1, and pass@k is shown only if every reward is 0 or 1."""
    missing_label: float = -100
    """The label that a regression model is not measured on. For a run, its `model.regression.loss_mask_val`."""

    @field_validator("pass_at_k", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return [value] if isinstance(value, int) else value or []

    @model_validator(mode="after")
    def _has_enough_responses(self) -> "ComparisonSettings":
        if (k := max(self.pass_at_k, default=0)) > self.num_responses:
            raise ValueError(f"pass@{k} needs at least {k} responses a row; raise eval.num_responses")
        return self

    @property
    def asks_for_passes(self) -> bool:
        return bool(self.pass_at_k) or self.pass_reward is not None


class ShortResponses(EpisodeSettings):
    def max_new_tokens(self, sequence_length: int) -> int:
        """The response length limit. It defaults to at most 256 tokens, since a base model may never stop."""
        return self.length_params.max_length or min(256, sequence_length // 2)


class EvalModelSettings(LanguageModelSettings):
    seed: int = 1234
    """Random seed for sampling. With a row's index, it gives the random numbers that both models use."""
    inference: ShortResponses = ShortResponses()


class EvalSettings(LanguageSettings):
    as_json: bool = False
    """`--json`: print the figures as one JSON object instead of a table."""
    eval: ComparisonSettings = ComparisonSettings()
    model: EvalModelSettings = EvalModelSettings()
    reward: RewardSettings = RewardSettings()
    remote: ClientSettings = ClientSettings()
