"""Settings for a model's parallel layout, batch sizes and optimiser."""

from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_aligner.config.settings import Rate, Settings
from nemo_aligner.models.lora.settings import PeftSettings
from nemo_aligner.models.spec import Implementation

_MEGATRON_TUNING = ("transformer_engine", "activations_checkpoint_method", "activations_checkpoint_num_layers")


class ScheduleSettings(Settings):
    name: Literal["CosineAnnealing", "linear", "cosine", "constant_with_warmup"] = "CosineAnnealing"
    """What follows the linear warm-up: NeMo's `CosineAnnealing`, or one of Transformers' schedules. Remove the schedule
    with `~model.optim.sched` for a constant rate.
    """
    warmup_steps: NonNegativeInt | None = None
    """Number of warm-up updates. Unset: with `CosineAnnealing` a tenth of the updates, and at most 10; else 0."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """The fraction of the updates that warm up, rounded up. It replaces `warmup_steps`."""
    constant_steps: NonNegativeInt = 0
    """Number of updates spent at `min_lr` at the end."""
    min_lr: NonNegativeFloat | None = None
    """The learning rate that the decay ends at. Unset: with `CosineAnnealing` a tenth of `lr`; else 0."""
    max_steps: PositiveInt | None = None
    """Length of the schedule, in updates. Unset: the length of the run."""

    @property
    def decays(self) -> bool:
        return self.name != "constant_with_warmup"

    def unused(self) -> list[str]:
        return ["warmup_steps"] * (self.warmup_ratio is not None) + ["constant_steps", "min_lr"] * (not self.decays)


class OptimizerSettings(Settings):
    name: Literal["distributed_fused_adam", "fused_adam", "mcore_distributed_optim", "adamw", "sgd"] = (
        "distributed_fused_adam"
    )
    """`adamw` or `sgd`. The names `distributed_fused_adam`, `fused_adam` and `mcore_distributed_optim` mean AdamW."""
    lr: NonNegativeFloat | None = 1e-5
    """Peak learning rate. Unset: chosen from the method, the model's size and LoRA; see docs/start/runs.md."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled weight decay. It applies to matrices, not to norms or biases."""
    betas: tuple[Rate, Rate] = (0.9, 0.98)
    """AdamW's decay rates for the first and second moments."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    sched: ScheduleSettings | None = None


class LayoutSettings(Settings):
    """Parallelism and micro-batching. These keys change speed and memory use, never the result."""

    engine: Literal["torch", "megatron"] = "torch"
    """The engine that runs the model. `megatron` needs the extra of that name."""
    tensor_model_parallel_size: PositiveInt = 1
    """Number of ranks that each layer is split over. At most the model's number of key-value heads."""
    pipeline_model_parallel_size: PositiveInt = 1
    """Number of pipeline stages. At most the model's number of layers."""
    context_parallel_size: PositiveInt = 1
    """Number of ranks that split each micro-batch's tokens, for samples too long for one. Not for hybrid models."""
    shard_weights: bool = False
    """Shard the weights and gradients over the data- and context-parallel ranks, with FSDP2. PyTorch engine only."""
    virtual_pipeline_model_parallel_size: PositiveInt | None = None
    """Megatron engine: number of model chunks per pipeline stage. More than one gives an interleaved pipeline."""
    expert_model_parallel_size: PositiveInt = 1
    """Megatron engine: number of ranks in a pipeline stage that a mixture's experts are divided among."""
    transformer_engine: bool | None = None
    """Megatron engine: set false to turn off Transformer Engine, which bf16 runs on GPUs use if it is installed."""
    sequence_parallel: bool = False
    """With tensor parallelism, also split the activations between attention and MLP blocks by token, to save memory."""
    micro_batch_tokens: PositiveInt | None = None
    """Maximum tokens in a micro-batch, per context-parallel rank. A longer sample or pair runs alone, and a long shared
    prefix adds to it; see docs/scale/scaling.md. Unset: 768 on a CPU and 8,192 on a GPU.
    """
    micro_batch_size: PositiveInt | None = None
    """Maximum samples, or pairs, in a micro-batch. Unset: only `micro_batch_tokens` limits it."""
    forward_micro_batch_size: PositiveInt | None = None
    """Maximum samples, or pairs, in a micro-batch of a pass without gradients. Unset: `micro_batch_size`."""
    share_prefixes: bool = True
    """Compute a prefix common to several samples once per micro-batch, and a long one once per pass."""

    @property
    def chunks(self) -> int:
        """The number of model chunks on each pipeline stage."""
        return self.virtual_pipeline_model_parallel_size or 1

    @property
    def team_size(self) -> int:
        """The number of ranks that work on the same samples."""
        return self.tensor_model_parallel_size * self.context_parallel_size * self.pipeline_model_parallel_size

    def unused(self) -> tuple[str, ...]:
        return () if self.engine == "megatron" else _MEGATRON_TUNING

    def token_budget(self, device: torch.device) -> int:
        return self.micro_batch_tokens or (8192 if device.type == "cuda" else 768)


class ImplementationSettings(Settings):
    implementation: Implementation = "auto"
    """The code that runs the model: `native` is the tuned decoder, and `transformers` is Transformers' own modelling
    code. `auto` takes the tuned decoder if it covers the model.
    """


class EngineSettings(LayoutSettings):
    """The settings of a model that is trained: its layout, batch size, dropout, optimiser and LoRA."""

    global_batch_size: PositiveInt = 16
    """Number of samples, pairs or responses in one update, over all ranks."""
    activations_checkpoint_granularity: Literal["full", "selective"] | None = None
    """Activation checkpointing: recompute each layer (`full`) or only its MLP (`selective`) in the backward pass."""
    activations_checkpoint_method: Literal["uniform", "block"] | None = None
    """Megatron engine, with `full`: recompute all layers in groups (`uniform`), or each stage's first few (`block`)."""
    activations_checkpoint_num_layers: PositiveInt | None = None
    """Megatron engine: number of layers in each `uniform` group, or in the `block`. Unset: 1."""
    hidden_dropout: Rate = 0.0
    """Dropout rate on the embedding and each residual branch. The rates in the model's own config are ignored."""
    attention_dropout: Rate = 0.0
    """Dropout rate on the attention weights."""
    ffn_dropout: Rate = 0.0
    """Dropout rate inside the MLP."""
    router_aux_loss_coef: NonNegativeFloat = 0.0
    """Weight of the load-balancing loss of a mixture of experts. It costs one extra forward pass per update."""
    optim: OptimizerSettings = OptimizerSettings()
    peft: PeftSettings = PeftSettings()
