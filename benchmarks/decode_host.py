"""Times the host's part of a decoding step outside the model, for 256 sequences of several lengths.

python -m benchmarks.decode_host [MODEL]

The model's layers are skipped, and its logits are the token frequencies of the README. Time inside PyTorch's operations
is left out, since a GPU would do that work. What it costs to call and to time them stays in, in place of launches.
"""

import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_aligner.batch.sample import ints
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.models.decoder.heads import LanguageHead
from nemo_aligner.models.files import ModelFiles
from nemo_aligner.models.source import ModelSource
from nemo_aligner.parallel.mesh import Mesh
from nemo_aligner.rollout.base import Request, Sampling, Stopping
from nemo_aligner.rollout.builtin.batcher import Batcher
from nemo_aligner.rollout.decoding import Decoding, StopRule
from nemo_aligner.rollout.settings import SamplingParams

SEQUENCES, WARM_UP, STEPS = 256, 16, 64
VOCABULARY = 2048  # more would only add arithmetic, and flush the host's caches as a GPU does not
SAMPLINGS = {"Default": Sampling(), "Top-k, top-p, penalty": Sampling(top_k=500, top_p=0.9, repetition_penalty=1.1)}


class Operations(TorchDispatchMode):
    seconds = 0.0

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        started = time.perf_counter()
        result = operation(*arguments, **named or {})
        self.seconds += time.perf_counter() - started
        return result


def host_seconds(source: ModelSource, length: int, sampling: Sampling) -> float:
    """The mean of `STEPS` steps. In each, four sequences need a new page, and in every sixteenth one ends."""
    tokenizer, model = source.files.tokenizer(), source.stage(Mesh(torch.device("cpu")), torch.float32)
    text = torch.tensor(tokenizer.encode(Path(__file__).parents[1].joinpath("README.md").read_text()))
    logits = text.bincount()[:VOCABULARY].log().expand(SEQUENCES, -1)
    batcher, hidden = Batcher(model, LayoutSettings(), SEQUENCES, StopRule(tokenizer)), torch.zeros(SEQUENCES, 1)
    batcher.runs_ahead = True
    for index in range(SEQUENCES):
        stopping = Stopping(WARM_UP + 16 * (index + 1), end_strings=tuple(SamplingParams().end_strings))
        batcher.add([Decoding(index, Request(ints([index // 4] * (length + index // 4)), index, sampling, stopping))])
    with (
        mock.patch.object(Batcher, "_forward", lambda self, *_, **__: hidden[: len(self.live) or None]),
        mock.patch.object(LanguageHead, "logits", lambda _, states, __: logits[: len(states)]),
    ):
        for _ in range(WARM_UP):
            batcher.step()
        with Operations() as operations:
            started = time.perf_counter()
            for _ in range(STEPS):
                batcher.step()
            return (time.perf_counter() - started - operations.seconds) / STEPS


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    source = ModelSource.open(ModelFiles(model), "native")
    print("| Tokens in a sequence |", " | ".join(f"{name}, ms" for name in SAMPLINGS), "|\n|--:|--:|--:|")
    for length in (1024, 4096, 16384):
        times = (f"{1e3 * host_seconds(source, length, sampling):.2f}" for sampling in SAMPLINGS.values())
        print(f"| {length:,} |", " | ".join(times), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
