"""Estimates a rank's memory: what it holds throughout a run, plus the most that any phase of a step adds."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from nemo_aligner.batch.context import BLOCKS_PER_RANK
from nemo_aligner.batch.plan import KEY_BUDGETS, Limits
from nemo_aligner.commands.dry_run.workload import Workload
from nemo_aligner.engine.estimate.activations import FP32, MicroBatchMemory
from nemo_aligner.engine.estimate.shards import ParameterCounts, Parameters, Split, share
from nemo_aligner.engine.settings import EngineSettings, LayoutSettings
from nemo_aligner.engine.torch.engine import postpones_gradients
from nemo_aligner.engine.weights import BATCH_VALUES
from nemo_aligner.kernels.paged import PAGE, cache_dtype
from nemo_aligner.kernels.prepacked import MOST_BYTES, is_packable
from nemo_aligner.models.export.hugging_face import SHARD_BYTES
from nemo_aligner.rollout.builtin.cache import capacity_for
from nemo_aligner.training.roles import Role, StepOutline

Layouts = Mapping[str, LayoutSettings]
"""Parallel layouts, by settings section."""

# The logits of a decoding step, their filtered or padded copy, and its exponentials.
_LOGIT_COPIES = 3


@dataclass
class RankMemory:
    """The estimated memory of each rank in `ranks`, in bytes."""

    ranks: range
    weights: int = 0
    gradients: int = 0
    optimiser: int = 0
    frozen: int = 0
    """The weights of frozen models, and the sampler's own copy of the weights if it has one."""
    activations: int = 0
    head: int = 0
    cache: int = 0
    """The KV cache, with the rest of what decoding needs, such as sharded weights gathered whole."""
    host: int = 0
    """Host memory: offloaded optimiser moments, plus a checkpoint's copy or one exported file, whichever is larger."""
    process: int = 0
    """The memory of Python and its libraries. Counted only when planning for a CPU."""
    peak: int = 0


@dataclass(frozen=True)
class Saves:
    """How the run saves checkpoints and its export, as far as that affects memory."""

    any: bool
    """Whether the run writes checkpoints."""
    in_background: bool
    """Whether any checkpoint is written while training continues."""
    export_dtype: torch.dtype


class Estimator:
    """Estimates per-rank memory for a run's models and workload, under any layout."""

    def __init__(
        self,
        roles: Sequence[Role],
        step: StepOutline,
        work: Workload,
        device: torch.device,
        dtype: torch.dtype,
        process: int,
        saves: Saves,
    ) -> None:
        self.roles, self.step, self.work, self.device, self.dtype = roles, step, work, device, dtype
        self._process, self._saves = process, saves
        self._parameters = {role.name: Parameters(role.source) for role in roles}
        sizes = [math.prod(shape) for shape in roles[0].source.info.shapes.values()]
        # The export's tensors arrive a batch at a time, and are held as messages, as tensors and with adapters merged.
        self._exporting = 3 * min(max(*sizes, BATCH_VALUES), sum(sizes)) * saves.export_dtype.itemsize
        self._export_file = min(sum(sizes) * saves.export_dtype.itemsize, SHARD_BYTES)

    def by_stage(self, layouts: Layouts, ranks: int) -> Iterator[RankMemory]:
        """Yield one estimate for each range of ranks that are on the same pipeline stage of every model."""
        pipelines = {layouts[role.section].pipeline_model_parallel_size for role in self.roles}
        starts = sorted({start for stages in pipelines for start in range(0, ranks, ranks // stages)})
        for start, stop in zip(starts, [*starts[1:], ranks], strict=True):
            yield self._rank(layouts, ranks, range(start, stop))

    def micro_batch_tokens(self, layout: LayoutSettings, split: Split, entries: int, most: int | None) -> int:
        """A rank's tokens in the largest micro-batch of a pass over `entries` rows or responses, `most` at a time."""
        budget = Limits(layout.token_budget(self.device) * split.cp).rows(self.work.shared * layout.share_prefixes)
        limits = [budget, math.ceil(entries / split.team_count) * self.work.row]
        return math.ceil(max(min(*limits, most * self.work.unit if most else budget), self.work.unit) / split.cp)

    def with_rollout_batch(self, size: int) -> "Estimator":
        """An estimator for the same run with another `rollout_micro_batch_size`."""
        sampling = self.step.sampling
        assert sampling
        other, settings = copy.copy(self), sampling.settings.model_copy(update={"rollout_micro_batch_size": size})
        other.step = replace(self.step, sampling=replace(sampling, settings=settings))
        return other

    def _rank(self, layouts: Layouts, ranks: int, members: range) -> RankMemory:
        size = self.dtype.itemsize
        memory = RankMemory(members, process=self._process, frozen=sum(self.step.whole_models.values()) * size)
        passes, saved, offloaded = [], 0, 0
        for role in self.roles:
            layout = layouts[role.section]
            split = Split.of(layout, ranks)
            stage = split.stage_of(members.start)
            shard = self._shard(role, layouts, split, stage)
            if role.trained:
                assert isinstance(layout, EngineSettings)
                moments = 0 if layout.optim.name == "sgd" else 2
                memory.weights += shard.weight_bytes(self.dtype, trains=True)
                memory.gradients += (shard.trainable + shard.sharded_trainable) * FP32
                masters = (shard.optimised - shard.sharded_trainable) * (self.dtype != torch.float32)
                memory.optimiser += (shard.optimised * moments + masters) * FP32
                saved += shard.optimised * FP32 * (moments + 1)
                if role.name in self.step.offloaded and self.device.type != "cpu":
                    offloaded += shard.optimised * FP32 * moments
                activations, head = self._training(role, layout, split, stage)
            else:
                memory.frozen += shard.weight_bytes(self.dtype)
                saved += shard.optimised * size * role.is_saved
                activations, head = self._scoring(role, layout, split, stage)
            passes.append((activations + self._gathered(role, layout, split, stage), head))
            if self.step.sampling and self.step.sampling.role == role.name:
                own_weights, memory.cache = self._sampling(role, layout, ranks, members.start)
                memory.frozen += own_weights
        memory.activations, memory.head = max(passes, key=sum)
        # PyTorch's checkpoint writer keeps a host copy of each tensor until the rank's file is complete.
        exports = members.start == 0 or self._export_file == SHARD_BYTES  # any rank may write one of several files
        memory.host = offloaded + max(saved * self._saves.any, self._export_file * exports)
        step = max(memory.activations + memory.head, memory.cache - offloaded)
        if self.device.type == "cpu":
            phases = step + saved * self._saves.in_background, memory.host
        else:
            phases = step, self._exporting
        held = memory.weights + memory.gradients + memory.optimiser + memory.frozen
        memory.peak = memory.process + held + max(phases)
        return memory

    def _shard(self, role: Role, layouts: Layouts, split: Split, stage: int) -> ParameterCounts:
        """A role's parameter counts on a stage, less the frozen base weights that it shares with a LoRA engine."""
        shard = self._parameters[role.name].on(split, stage)
        lends = role.may_share_base and any(
            each.source.files is role.source.files
            and each.source.info.has_adapters
            and Split.of(layouts[each.section], split.ranks) == split
            for each in self.roles[: [each.name for each in self.roles].index(role.name)]
        )
        if lends and role.source.info.has_adapters:
            return shard._replace(frozen=0, quantized=0)
        return ParameterCounts(0, 0, 0) if lends and not role.trained else shard

    def _gathered(self, role: Role, layout: LayoutSettings, split: Split, stage: int) -> int:
        """The bytes that a pass gathers: sharded weights, and the keys of other ranks or of a long prompt."""
        size, work = self.dtype.itemsize, self.work
        # FSDP2 holds a unit's weights, and the next one's twice as they arrive. It copies a gradient to reduce it.
        has_gradient = role.trained and not role.source.info.has_adapters
        weights = self._parameters[role.name].on(split, stage).gathered * (3 * size + 2 * FP32 * has_gradient)
        token, budget = _key_values(role, split), layout.token_budget(self.device) * split.cp
        is_long = layout.engine == "torch" and layout.share_prefixes and 4 * work.shared >= budget
        prefix = is_long * work.shared // split.cp * token * len(split.layers(role.source, stage))
        # One layer's keys and their gradients are joined at a time, and copied along the path of each block of rows.
        joined = (split.cp > 1) * max(budget, work.unit) * token * (1 + BLOCKS_PER_RANK) * (1 + role.trained)
        return weights + joined * size + prefix * (size + FP32 * role.trained)

    def _micro_batch(self, role: Role, layout: LayoutSettings, split: Split, tokens: int) -> MicroBatchMemory:
        keeps_copies = layout.share_prefixes and split.cp == 1
        keys = int(tokens * min(self.work.key_copies, KEY_BUDGETS)) if keeps_copies else tokens
        splits_tokens = layout.sequence_parallel or bool(role.source.info.experts and split.ep)
        return MicroBatchMemory.of(
            role.source, self.device, self.dtype, tokens, split.tp, keys, splits_tokens, layout.engine == "megatron"
        )

    def _training(self, role: Role, layout: EngineSettings, split: Split, stage: int) -> tuple[int, int]:
        tokens = self.micro_batch_tokens(layout, split, layout.global_batch_size, layout.micro_batch_size)
        batch, layers = self._micro_batch(role, layout, split, tokens), split.layers(role.source, stage)
        kept, again = _kept_and_recomputed(batch, layout, layers, split.chunks)
        # 1F1B keeps one micro-batch in flight per stage from this one on. Interleaved, it counts chunks instead.
        later = split.pp - stage - 1
        in_flight = later + 1 if split.chunks == 1 else (2 * later + (split.chunks - 1) * split.pp + 1) / split.chunks
        there_are = math.ceil(layout.global_batch_size / split.team_count) * math.ceil(self.work.row / self.work.unit)
        activations = int(kept * min(in_flight, there_are)) + again + max(map(batch.backward, layers))
        if layout.engine == "torch" and postpones_gradients(
            split.pp, stage, layout.activations_checkpoint_granularity, layout.shard_weights
        ):
            activations += sum(map(batch.postponed, layers))
        return activations, 0 if later else batch.head(training=True)

    def _scoring(self, role: Role, layout: LayoutSettings, split: Split, stage: int) -> tuple[int, int]:
        entries = self.step.rows * (self.step.sampling.per_prompt if self.step.sampling else 1)
        most = layout.forward_micro_batch_size or layout.micro_batch_size
        batch = self._micro_batch(role, layout, split, self.micro_batch_tokens(layout, split, entries, most))
        layers = split.layers(role.source, stage)
        return max(map(batch.forward, layers)), batch.head(training=False) if stage == split.pp - 1 else 0

    def _sampling(self, role: Role, layout: LayoutSettings, ranks: int, rank: int) -> tuple[int, int]:
        """The bytes of the sampler's own copy of the weights, if it needs one, and the bytes that decoding takes."""
        sampling, info, work = self.step.sampling, role.source.info, self.work
        assert sampling
        own, wanted = Split.of(layout, ranks), sampling.sampler.layout(layout)
        split = Split(ranks, wanted.tensor_model_parallel_size, wanted.pipeline_model_parallel_size)
        stage = split.stage_of(rank)
        shard, layers = self._parameters[role.name].on(split, stage), split.layers(role.source, stage)
        is_shared = layout.engine == "torch" and (split.tp, split.pp) == (own.tp, own.pp)
        whole = shard.weight_bytes(self.dtype)

        responses = math.ceil(self.step.rows / split.dp) * sampling.per_prompt
        slots = min(sampling.settings.rollout_micro_batch_size, responses)
        cached = min(slots * (1 + sampling.has_turns), responses)
        groups, prompts = math.ceil(cached / sampling.per_prompt), math.ceil(slots / sampling.per_prompt) * work.prompt
        pages = groups * (work.prompt // PAGE) + cached * math.ceil((work.prompt % PAGE + work.new) / PAGE)
        token = _key_values(role, split) * cache_dtype(self.device, self.dtype).itemsize
        attending, recurrent = self._parameters[role.name].decoding_state(layers)
        # A decoding step holds the recurrent states twice: before it and after it.
        cache = capacity_for(pages) * PAGE * token * attending + 2 * slots * recurrent * FP32
        if is_packable(self.device, self.dtype):
            cache += min((shard.frozen + shard.trainable) * self.dtype.itemsize, MOST_BYTES)
        prefill = self._micro_batch(
            role, layout, split, max(min(layout.token_budget(self.device), prompts), work.prompt)
        )
        logits = _LOGIT_COPIES * slots * info.vocab_size * FP32 * (stage == split.pp - 1)
        passing = max(*map(replace(prefill, sequence_parallel=False).forward, layers), logits)
        gathered = whole if is_shared and own.shard_weights else 0
        return 0 if is_shared else whole, cache + passing + gathered


def _key_values(role: Role, split: Split) -> int:
    """The number of values in one token's key and value in one layer, on one tensor-parallel rank."""
    return 2 * len(share(role.source.info.kv_heads, split.tp)) * role.source.info.head_dim


def _kept_and_recomputed(
    batch: MicroBatchMemory, layout: EngineSettings, layers: list[int], chunks: int
) -> tuple[int, int]:
    """The activation bytes that a stage saves per micro-batch, and the most that it recomputes at once."""
    if layout.activations_checkpoint_granularity is None:
        return sum(map(batch.layer, layers)), 0
    if layout.activations_checkpoint_granularity == "selective":
        return sum(batch.attention(layer) + batch.residual for layer in layers), max(map(batch.mlp, layers))
    in_groups = layout.engine == "megatron"
    count, largest = (in_groups and layout.activations_checkpoint_num_layers) or 1, max(map(batch.layer, layers))
    if in_groups and layout.activations_checkpoint_method == "block":
        recomputed = min(count * chunks, len(layers))
        return recomputed * batch.residual + sum(map(batch.layer, layers[recomputed:])), largest
    return len(layers) // count * batch.residual, count * largest
