"""Layers that hold this rank's shard of their weights, and know where it sits in the whole."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_aligner.kernels.linear import embedding, linear
from nemo_aligner.models.spec import ModelSpec
from nemo_aligner.parallel.mesh import Mesh
from nemo_aligner.parallel.pieces import Part
from nemo_aligner.parallel.region import TensorRegion

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "swish": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


class Weight(nn.Parameter):
    parts: Sequence[Part]
    """Boxes of whole tensors, stacked along the first dimension."""
    replicated: bool
    """Every tensor-parallel rank holds all of it."""
    tied: bool = False
    """The other end of the pipeline holds it too."""
    sink: Tensor | None = None
    """The fp32 buffer that takes its gradient, once an optimiser has adopted it."""


class WeightFactory:
    """Allocates, without initialising, this rank's shards of the tensors that a spec declares."""

    def __init__(self, spec: ModelSpec, mesh: Mesh, dtype: torch.dtype) -> None:
        self.spec, self.mesh, self.dtype = spec, mesh, dtype
        self._shapes = spec.shapes()

    def __call__(self, spans: Mapping[str, range | None], dim: int = 0, dtype: torch.dtype | None = None) -> Weight:
        parts = [Part.of(name, self._shapes[name], span, dim) for name, span in spans.items()]
        size = (sum(part.size[0] for part in parts), *parts[0].size[1:])
        weight = Weight(torch.empty(size, dtype=dtype or self.dtype, device=self.mesh.device), requires_grad=False)
        weight.parts, weight.replicated = parts, None in spans.values()
        return weight

    def bias(self, spans: Mapping[str, range | None]) -> Weight | None:
        """The bias of the named layers, if the architecture gives them one."""
        named = {f"{name}.bias": span for name, span in spans.items()}
        return self(named) if named.keys() <= self._shapes.keys() else None


class ColumnLinear(nn.Module):
    """Some output features of one or more projections of the same input, in a single product."""

    def __init__(self, make: WeightFactory, spans: Mapping[str, range]) -> None:
        super().__init__()
        self.weight = make({f"{name}.weight": span for name, span in spans.items()})
        self.bias = make.bias(spans)

    def forward(self, x: Tensor, region: TensorRegion) -> Tensor:
        return linear(region.enter(x), self.weight, self.bias, self.weight.sink)


class RowLinear(nn.Module):
    """A projection of some input features; the ranks' results add up."""

    def __init__(self, make: WeightFactory, name: str, span: range) -> None:
        super().__init__()
        self.weight = make({f"{name}.weight": span}, dim=1)
        self.bias = make.bias({name: None})

    def forward(self, x: Tensor, region: TensorRegion) -> Tensor:
        y = region.leave(linear(x, self.weight, None, self.weight.sink))
        return y if self.bias is None else y + self.bias


class Embedding(nn.Module):
    """Some rows of a table. Ids outside them give zeros, so the ranks' results add up."""

    def __init__(self, make: WeightFactory, name: str, rows: int) -> None:
        super().__init__()
        self.span = make.mesh.tp.share(rows)
        self.weight = make({f"{name}.weight": self.span})

    def forward(self, ids: Tensor) -> Tensor:
        rows = ids - self.span.start
        inside = rows.clamp(0, len(self.span) - 1)
        return embedding(inside, self.weight, self.weight.sink) * (rows == inside)[:, None]


class Norm(nn.Module):
    def __init__(self, make: WeightFactory, name: str) -> None:
        super().__init__()
        self.kind, self.eps = make.spec.norm, make.spec.norm_eps
        self.weight = make({f"{name}.weight": None})
        self.bias = make.bias({name: None})

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "rms":
            return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
