"""Our replacements for a model's linear layers, embedding, experts and norms, which also split them over ranks."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nemo_aligner.kernels.grouped import RowGroups
from nemo_aligner.kernels.pointwise import rms_norm
from nemo_aligner.models.decoder.experts import expert_projection
from nemo_aligner.models.decoder.layers import Embedding, Projection
from nemo_aligner.models.decoder.weights import WeightFactory
from nemo_aligner.models.transformers.mixing import current
from nemo_aligner.models.transformers.skeleton import Skeleton
from nemo_aligner.models.transformers.spec import TransformersSpec, expert_stacks, our_name

Factory = WeightFactory[TransformersSpec]

COLUMN_STYLES, ROW_STYLES = ("colwise", "colwise_gather_output"), ("rowwise", "rowwise_split_input")


def tensor_styles(skeleton: Skeleton) -> dict[nn.Module, str]:
    """The tensor-parallel style of each module in the layers, from the plan in the model's config class."""
    plan: Mapping[str, str] = type(skeleton.config).base_model_tp_plan or {}
    by_name = {pattern.partition(".*.")[2]: style for pattern, style in plan.items()}
    names = {module: re.sub(r"\.\d+(?=\.|$)", ".*", our_name(skeleton, module)) for module in skeleton.layers.modules()}
    return {x: style for x, name in names.items() if (style := by_name.get(name.removeprefix("layers.*.")))}


class Linear(nn.Module):
    """A linear layer in one of Transformers' tensor-parallel styles. Without one, every rank has all of it."""

    def __init__(self, make: Factory, name: str, style: str | None, config: Any) -> None:
        super().__init__()
        self.style = style if make.mesh.tp.size > 1 else None
        self.outputs, inputs = make.spec.places[f"{name}.weight"].our_shape
        self.bias = None
        if self.style in COLUMN_STYLES:
            self.projection = Projection(make, {name: make.mesh.tp.share(self.outputs)})
        elif self.style in ROW_STYLES:
            self.span = make.mesh.tp.share(inputs)
            self.projection, self.bias = Projection(make, {name: self.span}, dim=1), make.bias({name: None})
        else:
            self.projection = Projection(make.held_by("every rank"), {name: None})
        self._rope_size = getattr(config, "qk_rope_head_dim", 0)

    def forward(self, features: Tensor) -> Tensor:
        run, x = current().run, features.flatten(0, -2) if features.ndim > 1 else features[None]
        region = run.region
        if self.style in COLUMN_STYLES:
            y = run.in_region(self.projection, x)
            y = y if self.style == "colwise" else region.gather_features(y)
        elif self.style in ROW_STYLES:
            x = x if self.style == "rowwise" else region.enter(x)[:, self.span.start : self.span.stop]
            y = region.leave(self.projection(x, run))
            y = y if self.bias is None else y + self.bias
        else:
            y = self.projection(x, run)
        if self.style == "mla_kv_a_proj":  # DeepSeek's rotary key goes straight to each rank's own heads
            y = torch.cat([y[:, : -self._rope_size], region.enter(y[:, -self._rope_size :])], 1)
        return y.view(*features.shape[:-1], y.shape[1])


class StackedExperts(nn.Module):
    """The experts of a layer, after its router. Each tensor-parallel rank runs some of them."""

    def __init__(self, make: Factory, name: str, theirs: Any) -> None:
        super().__init__()
        stacks = expert_stacks(theirs)
        self.count = len(getattr(theirs, stacks[0]))
        self.own, make = make.mesh.tp.share(self.count), make.held_by("this rank")
        self.up, self.down = (
            expert_projection(make, [{f"{name}.{expert}.{stack}": None} for expert in self.own]) for stack in stacks
        )
        self._activate = self._activation(theirs)

    @staticmethod
    def _activation(theirs: Any) -> Callable[[Tensor], Tensor]:
        return theirs._apply_gate if theirs.has_gate else theirs.act_fn.forward

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        run = current().run
        x, shares = run.region.enter(x), run.region.enter(shares)
        groups, choices = RowGroups.by_sorting(chosen.flatten(), self.count)
        if len(self.own) < self.count:
            groups, rows = groups.select(self.own)
            choices = choices[rows]
        # A rank that has no token still takes part in the backward pass, through its empty rows.
        outputs = x.index_select(0, choices // chosen.shape[1])
        if self.own:
            outputs = self.down(self._activate(self.up(outputs, groups, run)), groups, run)
        weighted = outputs * shares.flatten().index_select(0, choices)[:, None]
        by_choice = weighted.new_zeros(chosen.numel(), x.shape[1]).index_copy(0, choices, weighted)
        return run.region.leave(by_choice.unflatten(0, chosen.shape).sum(1).to(x.dtype))


class Llama4Experts(StackedExperts):
    """Llama 4 hands each expert every token, times a router score that is 0 unless the token chose that expert."""

    @staticmethod
    def _activation(theirs: Any) -> Callable[[Tensor], Tensor]:
        return lambda x: theirs.act_fn(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1]

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        rows = x.any(1).nonzero()[:, 0]
        chosen = (rows // (len(x) // self.count))[:, None]
        outputs = super().forward(x.index_select(0, rows), chosen, torch.ones_like(chosen, dtype=x.dtype))
        return torch.zeros_like(x).index_copy(0, rows, outputs)


class _Lookup(nn.Embedding):
    table: Embedding

    def forward(self, ids: Tensor) -> Tensor:
        return current().run.region.leave(self.table(ids.flatten())).unflatten(0, ids.shape)


def use_table(embedding: Any, table: Embedding) -> None:
    """Make a model's embedding look its tokens up in ours. A subclass still does its own work, such as scaling."""
    theirs = type(embedding)
    embedding.__class__ = _Lookup if theirs is nn.Embedding else type(theirs.__name__, (theirs, _Lookup), {})
    embedding.table = table


def use_fast_norm(module: Any) -> None:
    """Run a module on our kernel if it is an RMSNorm of a kind that we know. The module must have its weight."""
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    has_only_gains = list(module._parameters) == ["weight"] and module.weight is not None and module.weight.ndim == 1
    if has_only_gains and eps and not module._modules and (shift := _gain_shift(module.__class__)) is not None:
        module.forward = lambda x: rms_norm(x, module.weight.float() + shift if shift else module.weight, eps)


@functools.cache
def _gain_shift(kind: Any) -> int | None:
    """What an RMSNorm class adds to its gains: 0, or 1 as in Gemma. None for a class that computes anything else."""
    if not kind.__name__.endswith("RMSNorm") or len(inspect.signature(kind.forward).parameters) != 2:
        return None
    if list(inspect.signature(kind).parameters)[1:] not in (["eps"], ["eps", "with_scale"]):
        return None
    gains, *rows = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    theirs, x = kind(8, 0.1), torch.stack(rows)
    theirs.weight.data = gains
    return next(
        (shift for shift in (0, 1) if torch.allclose(theirs(x), rms_norm(x, gains + shift, 0.1), atol=1e-5)), None
    )
