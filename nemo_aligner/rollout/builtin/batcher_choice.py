"""Chooses how a model decodes. A model on Transformers' code gets the fastest way that passes a check on its twin."""

from typing import TYPE_CHECKING, Any, cast

import torch

from nemo_aligner.console import log
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.models.decoder.base import Stage
from nemo_aligner.parallel.divided import Divided
from nemo_aligner.parallel.mesh import Mesh
from nemo_aligner.rollout.base import Request, Sampling, Stopping
from nemo_aligner.rollout.builtin.batcher import Batcher
from nemo_aligner.rollout.builtin.scheduling import ContinuousBatching
from nemo_aligner.rollout.builtin.separate import SeparateBatcher
from nemo_aligner.rollout.decoding import StopRule

if TYPE_CHECKING:
    from nemo_aligner.models.transformers.proof import Reference
    from nemo_aligner.models.transformers.spec import TransformersSpec

PAGED, CACHED, UNCACHED = "batched", "one sequence at a time", "one sequence at a time, without a cache"


def batcher_for(model: Stage, layout: LayoutSettings, slots: int, stop: StopRule) -> ContinuousBatching[Any]:
    way = PAGED if model.spec.is_tuned else decoding_of(cast("TransformersSpec", model.spec))
    if way == CACHED and model.mesh.pp.size > 1:  # Transformers' cache takes its length from the first layer's keys
        way = UNCACHED
    if way != PAGED:
        log.info("this model generates %s, which is slow", way)
    return _build(way, model, layout, slots, stop)


def _build(way: str, model: Stage, layout: LayoutSettings, slots: int, stop: StopRule) -> ContinuousBatching[Any]:
    return Batcher(model, layout, slots, stop) if way == PAGED else SeparateBatcher(model, slots, stop, way == CACHED)


def decoding_of(spec: "TransformersSpec") -> str:
    """How a model on Transformers' code can decode. Without a cache it runs as in training, which has been proved."""
    if "decoding" not in spec.findings:
        spec.findings["decoding"] = _proved_decoding(spec)
    return str(spec.findings["decoding"])


def _proved_decoding(spec: "TransformersSpec") -> str:
    from nemo_aligner.models.transformers.proof import Reference  # it imports much of Transformers

    assert spec.twin
    twin, way = spec.twin, CACHED if spec.packing == "separate" else PAGED
    reference = Reference(twin.model_class, twin.config)
    return way if _is_right(way, twin, reference) or _is_right(way, twin, reference.redrawn) else UNCACHED


@torch.no_grad()
def _is_right(way: str, twin: "TransformersSpec", reference: "Reference") -> bool:
    # Responses of unequal lengths in three slots, so that sequences share prompts, leave and join.
    prompts = [reference.sequences[0][:10]] * 2 + [each[:-2] for each in reference.sequences]
    requests = [Request(each, seed, Sampling(), Stopping(3 + seed % 3)) for seed, each in enumerate(prompts)]
    stage = reference.stage(twin, Mesh(torch.device("cpu")))
    try:
        backend = _build(way, stage, LayoutSettings(), 3, StopRule(range(twin.vocab_size)))
        completions = backend.complete(Divided.of(requests, stage.mesh.world), 0).own
    except Exception:  # whatever the model's own code raises
        return False
    return all(reference.generates(each.request.prompt, each.tokens, each.logprobs) for each in completions)
