"""Generation on the training job's own ranks."""

from collections.abc import Sequence

import torch

from nemo_aligner.batch.plan import Limits
from nemo_aligner.batch.sample import ints
from nemo_aligner.engine.base import Engine
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.models.decoder import Decoder
from nemo_aligner.parallel.mesh import World
from nemo_aligner.parallel.pieces import fill
from nemo_aligner.rollout.base import Completion, Request, Sampler
from nemo_aligner.rollout.batcher import Batcher
from nemo_aligner.rollout.decoding import Decoding, StopRule
from nemo_aligner.rollout.settings import GenerationSettings


class LocalSampler(Sampler):
    """Decodes with the policy's own storage or, with `reshard`, with a copy in which each stage is a whole model.

    Decoding through a pipeline leaves all but one stage idle; resharding trades memory for using them all.
    """

    def __init__(
        self,
        policy: Engine,
        world: World,
        layout: LayoutSettings,
        settings: GenerationSettings,
        stop: StopRule,
        reshard: bool = False,
    ) -> None:
        self.policy, self.settings, self.stop = policy, settings, stop
        self.limits = Limits(layout.token_budget(world.device), share=layout.share_prefixes)
        stages = 1 if reshard else layout.pipeline_model_parallel_size
        shared = policy.shared_decoder() if stages == layout.pipeline_model_parallel_size else None
        self._is_copy = shared is None
        self.model = shared or Decoder(
            policy.source.spec, world.mesh(layout.tensor_model_parallel_size, stages), policy.dtype
        )
        if self._is_copy and policy.source.spec.adapters:
            policy.source.load(self.model.pieces(weight for weight in self.model.weights() if not weight.trained))
        self.version: int | None = None

    def sync(self) -> None:
        if self._is_copy and self.version != self.policy.counters.applied:
            fill(self.model.pieces(), self.policy.export_weights())
        self.version = self.policy.counters.applied

    @torch.no_grad()
    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        assert self.version is not None, "call sync() before generate()"
        mesh = self.model.mesh
        work = [Decoding(index, requests[index]) for index in _share(requests, mesh.dp.rank, mesh.dp.size)]
        own = [
            (each.index, each.tokens, each.logprobs, self.stop.finished(each))
            for each in Batcher(self.model, self.settings, self.stop, self.limits, work).run()
        ]
        gathered = mesh.world.gather_objects(own if mesh.replica.is_last else [])
        return [
            Completion(requests[index], ints(tokens), torch.tensor(logprobs), finished, self.version)
            for index, tokens, logprobs, finished in sorted(result for results in gathered for result in results)
        ]


def _share(requests: Sequence[Request], rank: int, ranks: int) -> list[int]:
    """A replica's requests. A prompt's requests stay together, and long prompts go first, among their like."""
    groups: dict[bytes, list[int]] = {}
    for index, request in enumerate(requests):
        groups.setdefault(request.prompt.tobytes(), []).append(index)
    return [index for prompt in sorted(groups, key=len, reverse=True)[rank::ranks] for index in groups[prompt]]
