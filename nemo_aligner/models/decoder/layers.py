"""Linear maps, embeddings and norms on this rank's shard of their weights."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_aligner.kernels.linear import Recompute, add_linear_, embedding, linear
from nemo_aligner.kernels.pointwise import rms_norm
from nemo_aligner.models.decoder.forward_pass import Pass
from nemo_aligner.models.decoder.spec import DecoderSpec
from nemo_aligner.models.decoder.weights import Spans, WeightFactory


class Projection(nn.Module):
    """One or more linear layers on the same input, fused into one matmul, inside the tensor-parallel region.

    `dim=0` is column-parallel: a rank has a shard of the output features. `dim=1` is row-parallel: a rank has a shard
    of the input features, so the caller sums the ranks' results and then adds any bias.
    """

    def __init__(self, make: WeightFactory, spans: Spans, dim: int = 0) -> None:
        super().__init__()
        self.weight = make({f"{name}.weight": span for name, span in spans.items()}, dim, inside=True)
        self.bias = None if dim else make.bias(spans, inside=True)
        self.adapters = LowRank(make, spans, dim) if spans.keys() & make.spec.adapters.keys() else None

    def forward(self, x: Tensor, run: Pass, origin: Recompute | None = None) -> Tensor:
        if self.weight.quantized:
            y = self.weight.quantized.linear(x, self.bias)
        elif run.prepacked:
            y = run.prepacked.linear(x, self.weight, self.bias)
        else:
            y = linear(x, self.weight, self.bias, self.weight.sink, origin, run.postponed)
        return y if self.adapters is None else self.adapters(x, y, [p.size[0] for p in self.weight.parts], run)


class LowRank(nn.Module):
    """A projection's LoRA adapters. One factor is sharded like the base weight, so they need no extra collective."""

    def __init__(self, make: WeightFactory, spans: Spans, dim: int) -> None:
        super().__init__()
        self.site, self.sharded = f"{next(iter(spans))}.adapter", bool(dim)
        adapted = {name: make.spec.adapters[name] for name in spans if name in make.spec.adapters}
        a_spans = {adapter.a: spans[name] if dim else None for name, adapter in adapted.items()}
        self.a = make(a_spans, dim, inside=True)
        self.b = nn.ParameterList(
            make({f"{name}.lora_b": None if dim else spans[name]}, inside=True) for name in adapted
        )
        self.routes = [
            (list(a_spans).index(each.a), list(spans).index(name), each.scale) for name, each in adapted.items()
        ]

    def forward(self, x: Tensor, y: Tensor, widths: list[int], run: Pass) -> Tensor:
        """Add the adapters' outputs, in place, to the frozen output `y`, whose fused layers have these `widths`."""
        x = run.drop(x, run.dropout.adapter, self.site, self.sharded)
        reduced = linear(x, self.a, None, self.a.sink).split([part.size[0] for part in self.a.parts], 1)
        for (source, target, scale), b in zip(self.routes, self.b, strict=True):
            columns = slice(sum(widths[:target]), sum(widths[: target + 1]))
            y = add_linear_(y, columns, reduced[source] * scale, b, b.sink)
        return y


class TokenDeltas(nn.Module):
    """Trained offsets to some tokens' rows of a frozen table, for LoRA. Each rank holds all, but uses only its own."""

    def __init__(self, make: WeightFactory, table: str) -> None:
        super().__init__()
        self.ids = make.spec.trained_tokens[table]
        self.device_ids = torch.tensor(self.ids, device=make.mesh.device)
        self.weight = make({f"{table}.deltas": None}, inside=True)

    def forward(self, ids: Tensor) -> Tensor:
        """The offset for each id, or zeros if that token is not trained."""
        rows = torch.searchsorted(self.device_ids, ids).clamp(max=len(self.ids) - 1)
        return embedding(rows, self.weight, self.weight.sink) * (self.device_ids[rows] == ids)[:, None]


class Embedding(nn.Module):
    """A vocabulary-parallel embedding. Ids outside this rank's shard give zeros, so the results can be summed."""

    def __init__(self, make: WeightFactory, name: str, rows: int) -> None:
        super().__init__()
        self.span = make.mesh.tp.share(rows)
        self.weight = make({f"{name}.weight": self.span})
        self.deltas = TokenDeltas(make, name) if name in make.spec.trained_tokens else None

    def forward(self, ids: Tensor) -> Tensor:
        rows = ids - self.span.start
        inside = rows.clamp(0, len(self.span) - 1)
        x = embedding(inside, self.weight, self.weight.sink)
        return (x if self.deltas is None else x + self.deltas(ids)) * (rows == inside)[:, None]


class Norm(nn.Module):
    def __init__(self, make: WeightFactory[DecoderSpec], name: str, inside: bool = False) -> None:
        super().__init__()
        self.kind, self.eps = make.spec.norm, make.spec.norm_eps
        self.weight = make({f"{name}.weight": None}, inside=inside)
        self.bias = make.bias({name: None}, inside)

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "rms":
            return rms_norm(x, self.weight, self.eps)
        gain = self.weight + 1 if self.kind == "layer_plus_one" else self.weight
        return F.layer_norm(x, gain.shape, gain, self.bias, self.eps)
