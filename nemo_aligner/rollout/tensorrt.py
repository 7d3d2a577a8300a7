"""TensorRT-LLM as a back end."""

from typing import Any

from nemo_aligner.console import log
from nemo_aligner.parallel.mesh import World
from nemo_aligner.rollout.settings import TensorRTSettings


def is_available(settings: TensorRTSettings, world: World) -> bool:
    log.warning("TensorRT-LLM is not supported yet; the built-in engine generates")
    return False


TensorRT: Any = None
TensorRTSampler: Any = None
