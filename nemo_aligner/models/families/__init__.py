"""The supported architectures. A family is a config mapping and a weight map."""

from nemo_aligner.models.families.base import Family
from nemo_aligner.models.families.gpt2 import GPT2
from nemo_aligner.models.families.llama import LLAMA
from nemo_aligner.models.families.mistral import MISTRAL, MIXTRAL
from nemo_aligner.models.families.nemotron import NEMOTRON
from nemo_aligner.models.families.qwen import QWEN2, QWEN3, QWEN3_MOE

FAMILIES: dict[str, Family] = {
    "gpt2": GPT2,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "nemotron": NEMOTRON,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
}
