"""A policy's weights, for a sampler that holds the plain model and knows nothing of adapters."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from nemo_aligner.engine.base import Engine
from nemo_aligner.models.lora import merged
from nemo_aligner.models.spec import ModelSpec
from nemo_aligner.parallel.pieces import Shape


def plain_shapes(spec: ModelSpec, everything: bool) -> dict[str, Shape]:
    """Of all the plain model's tensors, or of those that training changes."""
    changes = {f"{projection}.weight" for projection in spec.adapters}
    shapes = replace(spec, adapters={}).shapes()
    return {name: shape for name, shape in shapes.items() if everything or not changes or name in changes}


def plain_weights(policy: Engine, everything: bool) -> Iterator[tuple[str, Tensor]]:
    """Collective. The tensors of `plain_shapes`, in its order, with any adapters merged in."""
    source = policy.source
    if not source.spec.adapters:
        return policy.export_weights()
    wanted, adapters = plain_shapes(source.spec, everything), {n: x.cpu() for n, x in policy.export_weights()}
    return ((name, tensor) for name, tensor in merged(source, adapters) if name in wanted)
