"""How responses are sampled."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from nemo_aligner.config.settings import Settings, Timeout
from nemo_aligner.errors import InputError
from nemo_aligner.rollout.base import Sampling


class SamplingParams(Settings):
    use_greedy: bool = False
    """Always take the most likely token instead of sampling."""
    temperature: float = 1.0
    """Sampling temperature. In training, it also applies to the policy's and the reference's log-probs."""
    top_k: NonNegativeInt = 0
    """Sample only from the k most likely tokens. 0 turns this off."""
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    """Nucleus sampling: sample only from the likeliest tokens that add up to this probability. 1 or 0 turns it off."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, penalises tokens already in the prompt or the response, as in Transformers. 1 turns this off."""
    end_strings: list[Annotated[str, Field(min_length=1)]] = ["<|endoftext|>", "<extra_id_1>"]  # noqa: RUF012
    """Strings that end a response, in addition to the model's stop tokens. A string may span several tokens."""

    @property
    def sampling(self) -> Sampling:
        return Sampling(**self.model_dump(exclude={"end_strings"}))

    @field_validator("temperature")
    @classmethod
    def _positive(cls, value: float) -> float:
        if value <= 0:
            raise ValueError("must be above 0; for the likeliest token, set use_greedy=true")
        return value


class LengthParams(Settings):
    max_length: PositiveInt | None = None
    """Maximum number of new tokens. Unset: half the sequence length."""
    min_length: NonNegativeInt = 1
    """Minimum number of new tokens, including the stop token."""


class GenerationSettings(Settings):
    sampling_params: SamplingParams = SamplingParams()
    length_params: LengthParams = LengthParams()
    rollout_micro_batch_size: PositiveInt = 64
    """Number of sequences that a rank decodes at once. The KV cache grows with it; a shared prompt is stored once."""

    def max_new_tokens(self, sequence_length: int) -> int:
        return self.length_params.max_length or sequence_length // 2

    def require_room(self, sequence_length: int, section: str, proviso: str = "") -> None:
        """Raise if the longest response leaves no room for a prompt. `proviso` qualifies the message's last advice."""
        if (longest := self.max_new_tokens(sequence_length)) >= sequence_length:
            raise InputError(
                f"{section}.length_params.max_length={longest} leaves no room for a prompt in {sequence_length} "
                f"tokens; lower it, or raise model.encoder_seq_length{proviso}"
            )


class EpisodeSettings(GenerationSettings):
    tools: list[str] = []  # noqa: RUF012
    """The functions that the model may call, each as `file.py:function`."""
    environment: str | None = None
    """An environment to act in: `file.py:Class` in TRL's convention, or an OpenEnv server's `ws://` address."""
    max_turns: PositiveInt | None = None
    """The most assistant turns in an episode. `length_params.max_length` caps all its tokens, with tools' results."""
    tool_timeout: Timeout = 60.0
    """Seconds to wait for a tool or an environment. After that, the model is told that its call gave no result."""
    tool_threads: bool = True
    """Run tools on threads, so that a slow one delays no other. False runs them in turn on the main thread."""
    max_concurrent_episodes: PositiveInt = 256
    """The most episodes that a rank plays at once."""

    @field_validator("tools", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value or []


class TensorRTSettings(Settings):
    python: str | None = None
    """The Python executable of the environment that has TensorRT-LLM. Unset: the current one."""
    free_gpu_memory_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Maximum size of TensorRT-LLM's KV cache, as a fraction of the GPU memory that is free when it starts."""
    timeout: Annotated[float, Field(gt=0, le=3000)] = 1800.0
    """Seconds to wait for TensorRT-LLM to start, to load a layer, or to produce the next token."""


class VLLMSettings(Settings):
    python: str | None = None
    """The Python executable of the environment that has vLLM. Unset: the current one."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, lt=1)] = 0.4
    """The fraction of each GPU's memory that vLLM takes while it generates, for its weights and its KV cache."""
    args: list[str] = []  # noqa: RUF012
    """More arguments for vLLM's server, such as `--enforce-eager`. They cannot replace those that the run sets."""


class GenerationLayout(TensorRTSettings):
    enable: bool = False
    """Generate with TensorRT-LLM. If it is not available, the run says so and uses the built-in sampler."""
    reshard: bool = False
    """Give each pipeline stage all layers for generation, so none idles. This takes a second copy of the weights."""
    tensor_model_parallel_size: PositiveInt | None = None
    """Number of ranks that each layer is split over for generation, by the built-in sampler too. Setting it implies
    `reshard`. Unset: `model.tensor_model_parallel_size`.
    """
