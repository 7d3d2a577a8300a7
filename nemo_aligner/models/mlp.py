"""The feed-forward branch, dense or a mixture. Both run inside the tensor-parallel region, on a shard of features."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_aligner.models.forward_pass import Pass
from nemo_aligner.models.layers import Projection
from nemo_aligner.models.weights import WeightFactory

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "swish": F.silu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


class MLP(nn.Module):
    def __init__(self, make: WeightFactory, name: str, size: int) -> None:
        super().__init__()
        self.gated, self.activation = make.spec.gated, ACTIVATIONS[make.spec.activation]
        self.site = f"{name.removeprefix('layers.')}.features"
        features = make.mesh.tp.share(size)
        self.up = Projection(make, {f"{name}.{part}": features for part in ("gate", "up")[not self.gated :]})
        self.down = Projection(make, {f"{name}.down": features}, dim=1)

    def forward(self, x: Tensor, run: Pass) -> Tensor:
        features = self.up(x, run)
        if self.gated:
            gate, up = features.chunk(2, dim=1)
            features = self.activation(gate) * up
        else:
            features = self.activation(features)
        return self.down(run.drop(features, run.dropout.ffn, self.site, sharded=True), run)


class MixtureOfExperts(nn.Module):
    """Every rank routes every token, and holds a shard of each expert. No token is dropped."""

    def __init__(self, make: WeightFactory, name: str) -> None:
        super().__init__()
        assert make.spec.experts
        self.spec = spec = make.spec.experts
        self.router = Projection(make, {f"{name}.router": None})
        self.experts = nn.ModuleList(MLP(make, f"{name}.experts.{index}", spec.ffn_size) for index in range(spec.count))

    def forward(self, x: Tensor, run: Pass) -> Tensor:
        probabilities = self.router(x, run).float().softmax(1)
        shares, chosen = probabilities.topk(self.spec.per_token)
        if run.on_routing:
            run.on_routing(probabilities, chosen)
        if self.spec.normalise:
            shares = shares / shares.sum(1, keepdim=True)
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=self.spec.count).tolist()
        inputs = x.index_select(0, order // self.spec.per_token).split(counts)
        outputs = torch.cat([expert(rows, run) for expert, rows in zip(self.experts, inputs, strict=True) if len(rows)])
        by_token = outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return (by_token * shares[..., None].to(x.dtype)).sum(1)
