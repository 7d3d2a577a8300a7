"""The supported architectures. A family is a config mapping and a weight map."""

from nemo_aligner.models.families.base import Family
from nemo_aligner.models.families.gpt2 import GPT2
from nemo_aligner.models.families.llama import LLAMA

FAMILIES: dict[str, Family] = {"gpt2": GPT2, "llama": LLAMA}
