"""A chunk of Megatron's `GPTModel` with our output heads, and the map from its parameters to our tensors."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from nemo_aligner.batch.outputs import Needs, Outputs
from nemo_aligner.batch.tree import MicroBatch
from nemo_aligner.engine.megatron.adapters import adapt_embedding, adapt_layer
from nemo_aligner.engine.megatron.gradients import reporting
from nemo_aligner.engine.megatron.layers import AttentionInputs, block_spec
from nemo_aligner.kernels.head import RowDeltas, VocabularyShard
from nemo_aligner.kernels.split_attention import SplitAttention
from nemo_aligner.models.decoder.forward_pass import RouterHook
from nemo_aligner.models.decoder.heads import language_outputs
from nemo_aligner.models.decoder.layers import TokenDeltas
from nemo_aligner.models.decoder.rope import Rotation, frequencies
from nemo_aligner.models.decoder.spec import DecoderSpec
from nemo_aligner.models.decoder.weights import Weight, WeightFactory
from nemo_aligner.models.megatron_names import Stack, megatron_tensors, vocabulary_shard
from nemo_aligner.parallel.group import Group
from nemo_aligner.parallel.mesh import Mesh
from nemo_aligner.parallel.pieces import Part, Piece, pieces_of
from nemo_aligner.parallel.region import TensorRegion


@dataclass(frozen=True)
class ParameterPlace:
    """Where a Megatron parameter lies within our unsharded tensors, and which other ranks hold it."""

    parts: tuple[Part, ...]
    is_copy: bool
    """True if it duplicates a parameter that another tensor-parallel rank or pipeline stage owns."""
    replicas: Group
    """The data-parallel ranks that hold it, and divide its optimiser state."""

    def pieces(self, values: Tensor, start: int = 0) -> Iterator[Piece]:
        """View `values` as pieces. They are laid out like the flattened parameter, from element `start` on."""
        return pieces_of(self.parts, values.detach().view(-1), start, self.is_copy)


class ModelChunk(GPTModel):
    """Consecutive layers, with uninitialised weights. A pipeline stage has one chunk, or several if interleaved."""

    def __init__(
        self,
        spec: DecoderSpec,
        config: TransformerConfig,
        mesh: Mesh,
        groups: ProcessGroupCollection,
        layers: range,
        vp_stage: int | None,
        transformer_engine: bool,
        adapter_dropout: float,
    ) -> None:
        make = WeightFactory(spec, mesh, config.params_dtype)
        with mesh.device:  # Megatron would leave routers and learned positions on the host
            super().__init__(
                config,
                block_spec(make, layers, transformer_engine, adapter_dropout),
                vocab_size=spec.vocab_size + -spec.vocab_size % mesh.tp.size,
                max_sequence_length=spec.max_positions,
                pre_process=layers.start == 0,
                post_process=layers.stop == spec.layers,
                share_embeddings_and_output_weights=spec.tied and not spec.scalars,
                position_embedding_type="learned_absolute" if spec.rope is None else "none",
                pg_collection=groups,
                vp_stage=vp_stage,
            )
        self.to(config.params_dtype)
        self.spec, self.mesh, self.layers = spec, mesh, layers
        self.frequencies = None if spec.rope is None else frequencies(spec.rope, spec.head_dim).to(mesh.device)
        if self.post_process and spec.scalars:
            del self.output_layer
            self.rm_head = nn.utils.skip_init(
                nn.Linear, spec.hidden_size, spec.scalars, spec.scalar_bias, device=mesh.device
            )
        self._head_table = "embed" if spec.tied else "head"
        tables = ["embed"] * self.pre_process + [self._head_table] * (self.post_process and not spec.scalars)
        self.deltas = nn.ModuleDict({name: TokenDeltas(make, name) for name in tables if name in spec.trained_tokens})
        if spec.adapters:
            for number, layer in zip(layers, self.decoder.layers, strict=True):
                adapt_layer(layer, number, make, adapter_dropout)
            if self.pre_process:
                adapt_embedding(self.embedding, self._deltas_of("embed"), mesh.tp)

    def _deltas_of(self, table: str) -> TokenDeltas | None:
        return cast(TokenDeltas, self.deltas[table]) if table in self.deltas else None

    def places(self, experts: Mesh) -> dict[nn.Parameter, ParameterPlace]:
        """Map each parameter to its place. Also zero the vocabulary's padding rows, which our tensors lack."""
        whole, shards = megatron_tensors(self.spec), megatron_tensors(self.spec, self.mesh.tp)
        places = {}
        for local_name, parameter in self.named_parameters():
            if isinstance(parameter, Weight):  # one of our own modules' weights, which know their parts
                stack, replicated = Stack(tuple(parameter.parts)), parameter.replicated
                tied = local_name == "deltas.embed.weight" and not self.pre_process
            else:
                name = self._whole_model_name(local_name)
                tied = name == "output_layer.weight" and self.share_embeddings_and_output_weights
                name = "embedding.word_embeddings.weight" if tied else name
                stack, replicated = shards[name], shards[name] == whole[name]
            is_expert = ".experts." in local_name
            if is_expert:  # reduce over the experts' data-parallel group, even without expert parallelism
                vars(parameter)["allreduce"] = False
            assert parameter[: stack.shape[0]].shape == stack.shape, local_name
            parameter.data[stack.shape[0] :] = 0
            is_copy = tied or (replicated and not self.mesh.tp.is_first)
            places[parameter] = ParameterPlace(stack.parts, is_copy, experts.dp if is_expert else self.mesh.dp)
        return places

    def sum_token_gradients(self) -> None:
        """Sum the gradients of LoRA's token offsets within this copy of the model. Megatron does not know of them."""
        for deltas in self.deltas.parameters():
            assert isinstance(deltas, Weight) and deltas.sink is not None
            self.mesh.tp.sum_(deltas.sink)
            if self.share_embeddings_and_output_weights:
                self.mesh.ends.sum_(deltas.sink)

    def _whole_model_name(self, name: str) -> str:
        """Map a local parameter name to the whole model's: global layer numbers, and fused norm names."""
        name = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda number: str(self.layers[int(number[0])]), name)
        if ".pre_mlp_layernorm." in name and not self.spec.has_experts(int(name.split(".")[2])):
            return name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        return name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")

    def run(self, batch: MicroBatch, context: Group, on_routing: RouterHook | None) -> Tensor:
        """Run the layers on this rank's rows of a micro-batch that the ranks of `context` share.

        Returns the next chunk's input or the final hidden states, both `[rows, 1, hidden]`.
        """
        rows, dtype = len(batch.tokens), self.config.params_dtype
        rotate = None if self.frequencies is None else Rotation(batch.positions, self.frequencies, dtype)
        attend = SplitAttention(batch, context, recomputed=self.config.recompute_method == "uniform")
        tree = AttentionInputs(rows=rows, attend=attend, rotate=rotate, on_routing=on_routing)
        fillers = -rows % self.mesh.tp.size if self.config.sequence_parallel else 0
        tokens, positions = (F.pad(ids, (0, fillers))[None] for ids in (batch.tokens, batch.positions))
        return self(tokens, positions, attention_mask=None, packed_seq_params=tree)

    def _postprocess(self, hidden_states: Tensor, **_: Any) -> Tensor:
        """Skip Megatron's head, which would compute logits for every row and include the vocabulary's padding."""
        return hidden_states

    def head(self, hidden: Tensor, batch: MicroBatch, needs: Needs) -> Outputs[Any]:
        hidden, sharded = hidden.squeeze(1), self.config.sequence_parallel
        if self.spec.scalars:
            if sharded:
                gather = tensor_parallel.gather_from_sequence_parallel_region
                hidden = gather(hidden, tensor_parallel_output_grad=False, group=self.tp_group)
            return Outputs(batch.samples, self.rm_head(hidden.index_select(0, batch.sources).float()))
        hidden = TensorRegion(self.mesh.tp, len(batch.tokens), sharded).enter(hidden).index_select(0, batch.sources)
        tied, rows = self.share_embeddings_and_output_weights, vocabulary_shard(self.spec, self.mesh.tp)
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        sink = weight.main_grad[: len(rows)] if weight.requires_grad and torch.is_grad_enabled() else None
        if not (tied and self.pre_process):  # otherwise the embedding's own gradient comes later
            hidden = reporting(hidden, [weight])
        own = self._deltas_of(self._head_table)
        deltas = None if own is None else RowDeltas(own.ids, own.device_ids, own.weight, own.weight.sink)
        shard = VocabularyShard(weight.detach()[: len(rows)], rows.start, self.mesh.tp, sink, deltas)
        return language_outputs(hidden, shard, batch, needs)
