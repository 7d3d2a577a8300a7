"""What the parts of a decoder cost, and the pipeline stages that follow from it."""

from nemo_aligner.batch.plan import Costs
from nemo_aligner.models.spec import ModelSpec
from nemo_aligner.parallel.group import Group

# The share of rows that are targets is not known when the layers are placed. It is a third in DPO, and all in GRPO.
_TARGETS_PER_ROW = 0.5


def costs(spec: ModelSpec) -> Costs:
    def features(layer: int) -> int:
        return (
            spec.experts.per_token * spec.experts.ffn_size
            if spec.experts and spec.has_experts(layer)
            else spec.ffn_size
        )

    attention = 2 * (spec.heads + spec.kv_heads) * spec.head_dim
    row = spec.hidden_size * sum(attention + (2 + spec.gated) * features(layer) for layer in range(spec.layers))
    return Costs(
        (spec.scalars or spec.vocab_size) * spec.hidden_size / row, 2 * spec.heads * spec.head_dim * spec.layers / row
    )


def stage_layers(spec: ModelSpec, stages: int, stage: int) -> range:
    """The last stage also runs the head, so it takes fewer layers."""
    head = _TARGETS_PER_ROW * costs(spec).target * spec.layers
    earlier = spec.layers - max(min(round((spec.layers + head) / stages - head), spec.layers - stages + 1), 1)
    return range(earlier, spec.layers) if stage == stages - 1 else Group(tuple(range(stages - 1))).share(earlier, stage)
