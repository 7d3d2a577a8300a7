"""`serve generate`: a language model that decodes for many clients at once, and takes new weights from a trainer."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from nemo_aligner.commands.language_model import LanguageModel, RunsLanguageModel
from nemo_aligner.config.settings import Timeout
from nemo_aligner.data.encode.tokens import vocabulary_hash
from nemo_aligner.engine.create import compute_dtype
from nemo_aligner.errors import AlignerError
from nemo_aligner.parallel.channel import Channel, prepare_channel
from nemo_aligner.parallel.mesh import World
from nemo_aligner.remote.settings import GENERATION_PORT
from nemo_aligner.remote.weights import buckets, unpack
from nemo_aligner.rollout.base import Request
from nemo_aligner.rollout.choice import SamplerChoice, SamplerOptions
from nemo_aligner.rollout.decoding import Decoding
from nemo_aligner.rollout.settings import TensorRTSettings
from nemo_aligner.serve.server import Service
from nemo_aligner.serve.settings import ListenSettings, ServerSettings

_STEPS_PER_CALL = 4  # new requests join, and tokens are streamed, between calls


class DecodingSettings(ListenSettings):
    backend: Literal["builtin", "tensorrt_llm"] = "builtin"
    """If TensorRT-LLM is absent, the server says so and uses the built-in engine."""
    trt_llm: TensorRTSettings = TensorRTSettings()
    rollout_micro_batch_size: PositiveInt = 64
    """Sequences that a replica decodes at once."""
    max_waiting_rows: PositiveInt = 16384
    """With more sequences than this under way, a request gets status 429."""
    bucket_megabytes: PositiveFloat | None = None
    """Weights arrive in buckets of this size, or of one larger tensor. Unset: 256 on a GPU, and 16 on a CPU."""
    transfer_timeout: Timeout = 300.0
    """Seconds to wait for a bucket."""


class GenerationServerSettings(ServerSettings, RunsLanguageModel):
    inference: DecodingSettings = DecodingSettings(port=GENERATION_PORT, max_request_megabytes=64)


class Progress(NamedTuple):
    """What one sequence has generated since it was last reported."""

    number: int
    tokens: list[int]
    logprobs: list[float]
    stopped: bool
    done: bool


class GenerationService(Service):
    schema, role, needs = GenerationServerSettings, "generation", "aiohttp"

    def __init__(self, settings: GenerationServerSettings, world: World) -> None:
        super().__init__(settings, world)
        prepare_channel(world, settings.inference.host)
        self.settings, self.model = settings, LanguageModel(settings, world)
        self._dtype, keys = compute_dtype(settings.trainer.precision, world.device), settings.inference
        options = SamplerOptions(tensorrt=keys.trt_llm if keys.backend == "tensorrt_llm" else None)
        source, length = self.model.source, self.model.sequence_length
        tokenizer = source.files.tokenizer()  # a second one, since the HTTP front end encodes on another thread
        self._choice = SamplerChoice(options, world, source, settings.model, tokenizer, length)
        self.shapes = source.info.shapes
        # On a CPU, the allocator reuses small buffers, but maps each large one afresh, which takes longer than sending.
        megabytes = keys.bucket_megabytes or (16 if world.device.type == "cpu" else 256)
        self._bucket_elements = int(megabytes * 2**20) // self._dtype.itemsize
        self._live: dict[int, tuple[Decoding, int]] = {}
        """The sequences being decoded, by number, each with the count of its tokens already reported."""
        self._channel: Channel | None = None

    def start(self, stack: ExitStack) -> None:
        self.backend = self._choice.backend(self._dtype, self.settings.inference.rollout_micro_batch_size)
        stack.callback(self.backend.close)

    def describe(self) -> dict[str, Any]:
        return {
            "backend": self._choice.name,
            "dtype": str(self._dtype).removeprefix("torch."),
            "vocabulary": vocabulary_hash(self.model.encoder.tokenizer),
            "architecture": self.model.source.info.architecture,
            "max_length": self.model.sequence_length,
            "max_rows": self.settings.inference.max_rows,
            "max_request_megabytes": self.settings.inference.max_request_megabytes,
            "bucket_elements": self._bucket_elements,
        }

    def check(self, request: Request) -> None:
        """Refuse what the back end cannot do, before it joins a batch."""
        self._choice.check(request.sampling, request.stopping.min_new_tokens)

    def advance(self, new: Sequence[tuple[int, int, Request]], cancelled: Sequence[int]) -> list[Progress]:
        """Add and cancel requests, then decode a few steps. `new` holds (number, replica, request). Collective."""
        backend, mesh = self.backend, self.backend.mesh
        work = [Decoding(number, request) for number, replica, request in new if replica == mesh.dp.rank]
        self._live |= {each.index: (each, 0) for each in work}
        backend.add(work)
        for number in self._live.keys() & cancelled:
            self._live[number][0].cancelled = True
        for _ in range(_STEPS_PER_CALL):
            if backend.busy:
                backend.step()
        backend.check()
        own = [
            Progress(number, each.tokens[told:], each.logprobs[told:], each.stopped, each.done)
            for number, (each, told) in self._live.items()
            if mesh.replica.is_last and (each.done or len(each.tokens) > told)
        ]
        reports = [report for reports in mesh.world.gather_objects(own) for report in reports]
        for report in reports:
            if report.number in self._live:
                decoding, told = self._live.pop(report.number)
                self._live |= {} if report.done else {report.number: (decoding, told + len(report.tokens))}
        return reports

    def open_channel(self, address: str, senders_gpu: str | None) -> dict[str, Any] | None:
        self._channel = Channel.offer(address, self.world.device, senders_gpu) if self.world.group.is_first else None
        return self._channel.ticket if self._channel else None

    def receive(self, names: Sequence[str]) -> None:
        while self.backend.busy:  # let cancelled sequences drain
            self.backend.step()
        self.backend.load(self._arriving({name: self.shapes[name] for name in names}))

    def _arriving(self, shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, Tensor]]:
        ranks, device = self.world.group, self.world.device
        in_fp32 = self.model.source.info.in_fp32
        for names in buckets(shapes, self._bucket_elements, in_fp32):
            dtype = torch.float32 if names[0] in in_fp32 else self._dtype
            bucket = torch.empty(sum(math.prod(shapes[name]) for name in names), dtype=dtype, device=device)
            ranks.first_does(partial(self._fill, bucket))
            yield from unpack(ranks.broadcast_(bucket, 0), names, shapes)

    def _fill(self, bucket: Tensor) -> None:
        assert self._channel
        try:
            bucket.copy_(
                self._channel.transfer(bucket.to(self._channel.device), self.settings.inference.transfer_timeout)
            )
        except RuntimeError as error:
            self._channel = None
            raise AlignerError(f"the weights stopped arriving ({str(error).splitlines()[0][:200]})") from None
