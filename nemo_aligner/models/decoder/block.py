"""One transformer layer."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_aligner.models.decoder.forward_pass import Pass
from nemo_aligner.models.decoder.layers import Norm, Projection
from nemo_aligner.models.decoder.mlp import MLP, MixtureOfExperts
from nemo_aligner.models.decoder.rope import Rotation
from nemo_aligner.models.decoder.spec import DecoderSpec
from nemo_aligner.models.decoder.weights import WeightFactory


class Block(nn.Module):
    def __init__(self, make: WeightFactory[DecoderSpec], layer: int) -> None:
        super().__init__()
        spec, name = make.spec, f"layers.{layer}"
        self.layer, self.head_dim, self.window = layer, spec.head_dim, spec.windows.get(layer)

        # Ranks take whole key-value groups, so head counts need not divide by their number.
        groups, per_group = make.mesh.tp.share(spec.kv_heads), spec.heads // spec.kv_heads
        self.heads = [len(groups) * per_group, len(groups), len(groups)]
        keys = range(groups.start * spec.head_dim, groups.stop * spec.head_dim)
        queries = range(keys.start * per_group, keys.stop * per_group)
        self.attention_norm = Norm(make, f"{name}.attention_norm")
        self.qkv = Projection(make, {f"{name}.q": queries, f"{name}.k": keys, f"{name}.v": keys})
        self.head_norms = nn.ModuleList(Norm(make, f"{name}.{part}_norm", inside=True) for part in "qk" * spec.qk_norm)
        self.out = Projection(make, {f"{name}.out": queries}, dim=1)
        self.out_bias = make.bias({f"{name}.out": None})

        self.mlp_norm = Norm(make, f"{name}.mlp_norm")
        self.mlp = MixtureOfExperts(make, name) if spec.has_experts(layer) else MLP(make, name, spec.ffn_size)
        self.mlp_bias = make.bias({f"{name}.down": None})

    def forward(self, x: Tensor, run: Pass, rotate: Rotation | None, rows: Tensor | None = None) -> Tensor:
        """Run the layer. If `rows` is given, only those rows' outputs are computed."""
        mixed = self._attention(x, run, rotate)
        if rows is not None:
            x, mixed = x.index_select(0, rows), mixed.index_select(0, rows)
        x = x + self._leave(self.out(mixed, run), self.out_bias, run, "attention")
        if run.recompute == "selective":
            return x + checkpoint(self._mlp, x, run, use_reentrant=False, preserve_rng_state=False)
        return x + self._mlp(x, run)

    def _attention(self, x: Tensor, run: Pass, rotate: Rotation | None) -> Tensor:
        qkv = run.in_region(self.qkv, self.attention_norm(x)).unflatten(1, (-1, self.head_dim))
        if self.head_norms:
            *normed, v = qkv.split(self.heads, 1)
            qkv = torch.cat([*(norm(each) for norm, each in zip(self.head_norms, normed, strict=True)), v], 1)
        q, k, v = (rotate(qkv, sum(self.heads[:2])) if rotate else qkv).split(self.heads, 1)
        with run.seeded(run.dropout.attention, f"{self.layer}.scores", sharded=True):
            return run.attend(self.layer, q, k, v, run.dropout.attention, self.window).flatten(1)

    def _mlp(self, x: Tensor, run: Pass) -> Tensor:
        return self._leave(run.in_region(self.mlp, self.mlp_norm(x)), self.mlp_bias, run, "mlp")

    def _leave(self, partial: Tensor, bias: Tensor | None, run: Pass, branch: str) -> Tensor:
        whole = run.region.leave(partial)
        return run.drop_hidden(whole if bias is None else whole + bias, f"{self.layer}.{branch}")
