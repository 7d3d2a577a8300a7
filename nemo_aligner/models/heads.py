"""The two heads. Both take final hidden states from inside the tensor-parallel region."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_aligner.batch.outputs import Needs
from nemo_aligner.kernels.head import VocabularyShard, target_logprobs
from nemo_aligner.kernels.linear import linear
from nemo_aligner.models.layers import Weight, WeightFactory
from nemo_aligner.parallel.region import TensorRegion


class LanguageHead(nn.Module):
    def __init__(self, make: WeightFactory, embedding: Weight | None) -> None:
        super().__init__()
        self.group, self.vocab_size = make.mesh.tp, make.spec.vocab_size
        self.span = self.group.share(self.vocab_size)
        if make.spec.tied and embedding is not None:
            self.weight = embedding
        else:
            self.weight = make({"embed.weight" if make.spec.tied else "head.weight": self.span})
            self.weight.tied = make.spec.tied

    def forward(self, hidden: Tensor, targets: Tensor, needs: Needs) -> tuple[Tensor, Tensor | None]:
        shard = VocabularyShard(self.weight, self.span.start, self.group, self.weight.sink)
        return target_logprobs(hidden, shard, targets, needs.temperature, needs.entropy)

    def logits(self, hidden: Tensor) -> Tensor:
        """Whole fp32 logits, for the few rows of a decoding step."""
        local = F.linear(hidden, self.weight).float()
        if self.group.size == 1:
            return local
        widths = [len(self.group.share(self.vocab_size, rank)) for rank in range(self.group.size)]
        shards = self.group.gather(F.pad(local, (0, widths[0] - len(self.span)))[None])
        return torch.cat([shard[:, :width] for shard, width in zip(shards, widths, strict=True)], dim=1)


class ScalarHead(nn.Module):
    """A reward or value head: fp32 in any precision, and without a bias, as in Transformers."""

    def __init__(self, make: WeightFactory) -> None:
        super().__init__()
        self.group = make.mesh.tp
        self.span = self.group.share(make.spec.hidden_size)
        self.weight = make({"score.weight": self.span}, dim=1, dtype=torch.float32)

    def forward(self, hidden: Tensor, targets: Tensor, needs: Needs) -> tuple[Tensor, None]:
        features = hidden[:, self.span.start : self.span.stop].float()
        return TensorRegion(self.group, len(hidden)).leave(linear(features, self.weight, None, self.weight.sink)), None
