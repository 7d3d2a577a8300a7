"""How responses are sampled."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from nemo_aligner.config.settings import Settings


class SamplingParams(Settings):
    use_greedy: bool = False
    """Take the likeliest token."""
    temperature: float = 1.0
    """In training, the policy's and the reference's log-probs use it too."""
    top_k: NonNegativeInt = 0
    """0 is off."""
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    """1 and 0 are off."""
    repetition_penalty: PositiveFloat = 1.0
    """Divides the logits of tokens in the prompt or the response so far, as in Transformers."""
    end_strings: list[Annotated[str, Field(min_length=1)]] = ["<|endoftext|>", "<extra_id_1>"]  # noqa: RUF012
    """End a response, as the model's own stop tokens do. They may span tokens."""

    @field_validator("temperature")
    @classmethod
    def _positive(cls, value: float) -> float:
        if value <= 0:
            raise ValueError("must be above 0; for the likeliest token, set use_greedy=true")
        return value


class LengthParams(Settings):
    max_length: PositiveInt | None = None
    """Most new tokens. Unset: half the sequence length."""
    min_length: NonNegativeInt = 1
    """Fewest new tokens, the stop token included."""


class GenerationSettings(Settings):
    sampling_params: SamplingParams = SamplingParams()
    length_params: LengthParams = LengthParams()
    rollout_micro_batch_size: PositiveInt = 64
    """Sequences that a rank decodes at once. The KV cache holds their tokens, and a shared prompt once."""

    def max_new_tokens(self, sequence_length: int) -> int:
        return self.length_params.max_length or sequence_length // 2


class TensorRTSettings(Settings):
    python: str | None = None
    """The Python of the environment that has TensorRT-LLM. Unset: this one."""
    free_gpu_memory_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The most that its KV cache takes, of the memory that is free when it starts."""
    timeout: Annotated[float, Field(gt=0, le=3000)] = 1800.0
    """Seconds that it may take to start, to load a layer, or to give the next token."""


class GenerationLayout(TensorRTSettings):
    enable: bool = False
    """Generate with TensorRT-LLM. If it is absent, the run says so and uses the built-in engine."""
    reshard: bool = False
    """Generate with each pipeline stage as a whole replica. It takes memory for a second copy of the weights."""
