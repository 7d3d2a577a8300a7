"""LoRA: choosing the projections and token rows to adapt, initialising the adapters, and merging them."""

import hashlib
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from nemo_aligner.console import log
from nemo_aligner.errors import InputError
from nemo_aligner.kernels.nf4 import QuantizedMatrix
from nemo_aligner.models.lora.peft import by_matrix, read_adapter
from nemo_aligner.models.lora.settings import TARGETS, LoraSettings, PeftSettings
from nemo_aligner.models.source import ModelSource, PartReader
from nemo_aligner.models.spec import NOT_ADAPTED, Adapter, ModelSpec
from nemo_aligner.parallel.pieces import Part
from nemo_aligner.seeds import derive_seed

# Values that do not signal a wish for LoRA: our defaults, and those in NeMo-Aligner's configs with `peft_scheme: none`.
_AS_SHIPPED = [
    LoraSettings(target_modules=targets, alpha=alpha, column_init_method=init).model_dump()
    for targets in (["all"], ["attention_qkv"])
    for alpha in (None, 32)
    for init in ("kaiming", "xavier")
]


def adapt(
    source: ModelSource, settings: PeftSettings, seed: int, section: str = "model", unlearnt: Collection[int] = ()
) -> ModelSource:
    """`source` with the adapters that the settings ask for, if any. `unlearnt` tokens are trained like added ones."""
    if settings.peft_scheme != "lora":
        if section == "model" and settings.lora_tuning.model_dump() not in _AS_SHIPPED:
            log.warning("model.peft.peft_scheme is none, so all weights are trained and lora_tuning has no effect")
        return source.with_quantization(None)
    source = with_adapters(source, settings, seed, section, unlearnt)
    spec = source.spec
    trained, total = (sum(map(math.prod, shapes.values())) for shapes in (spec.trained_shapes(), spec.shapes()))
    rows = f", with the rows of {count} token(s)" if (count := len(set().union(*spec.trained_tokens.values()))) else ""
    log.info("LoRA trains %s of the %s's %s parameters%s", f"{trained:,}", section, f"{total:,}", rows)
    return source


def with_adapters(
    source: ModelSource, settings: PeftSettings, seed: int, section: str = "model", unlearnt: Collection[int] = ()
) -> ModelSource:
    """`adapt` for settings that ask for LoRA, without its message."""
    lora, key = settings.lora_tuning, f"{section}.peft.lora_tuning"
    if settings.restore_from_path:
        adapters, tensors, deltas = read_adapter(settings.restore_from_path, source, settings.allow_other_base)
    else:
        adapters, deltas = _choose(source, lora, key), {}
        methods = {"lora_a": lora.column_init_method, "lora_b": lora.row_init_method}
        tensors = {
            name: _initial(methods[kind], shape, derive_seed(seed, name))
            for name, shape in replace(source.spec, adapters=adapters).shapes().items()
            if (kind := name.rpartition(".")[2]) in methods
        }
    tokens = {*source.new_rows, *source.added_tokens, *unlearnt} if lora.train_new_tokens else ()
    source = _with_token_rows(
        replace(source, spec=replace(source.spec, adapters=adapters), added=tensors), tokens, deltas
    )
    if not set(source.new_rows).issubset(source.spec.trained_tokens.get("embed", ())):
        raise InputError(f"the rows of model.data.added_tokens would stay untrained; set {key}.train_new_tokens=true")
    return source


def _with_token_rows(
    source: ModelSource, tokens: Collection[int], saved: Mapping[str, Mapping[int, Tensor]]
) -> ModelSource:
    """Make the rows of `tokens` trainable. Their deltas start at zero, or from a loaded adapter's `saved` ones."""
    trained, tensors, zero = {}, dict(source.added), torch.zeros(source.spec.hidden_size)
    for table in source.spec.tables():
        if deltas := {**dict.fromkeys(tokens, zero), **saved.get(table, {})}:
            trained[table] = tuple(sorted(deltas))
            tensors[f"{table}.deltas"] = torch.stack([deltas[id_] for id_ in trained[table]])
    return replace(source, spec=replace(source.spec, trained_tokens=trained), added=tensors)


def _choose(source: ModelSource, lora: LoraSettings, key: str) -> dict[str, Adapter]:
    if max(layers := lora.layer_selection or range(1, source.spec.layers + 1)) > source.spec.layers:
        raise InputError(f"{key}.layer_selection names layer {max(layers)}, but the model has {source.spec.layers}")
    parts = {part for target in lora.target_modules for part in TARGETS[target]}
    rank = lora.adapter_dim
    adapters: dict[str, Adapter] = {}
    for names in by_matrix(source.family, projections := source.spec.projections()):
        # Adapt a fused matrix as a whole, or PEFT could not load the result.
        if int(re.findall(r"\d+", names[0])[0]) + 1 in layers and any(
            parts & projections[x] and NOT_ADAPTED not in projections[x] for x in names
        ):
            adapters |= dict.fromkeys(names, Adapter(f"{names[0]}.lora_a", rank, (lora.alpha or rank) / rank))
    if not adapters:
        raise InputError(
            f"{key}.target_modules={lora.target_modules} matches nothing in {source.files.name}; try [all]"
        )
    return adapters


def _initial(method: str, shape: tuple[int, ...], seed: int) -> Tensor:
    if method == "zero":
        return torch.zeros(()).expand(shape)
    generator = torch.Generator().manual_seed(seed)
    if method == "kaiming":
        return torch.empty(shape).uniform_(-1, 1, generator=generator) / math.sqrt(shape[-1])
    std = 0.2 if method == "normal" else math.sqrt(2 / sum(shape))
    return torch.randn(shape, generator=generator) * std


def with_saved_adapter(source: ModelSource, name: str | None) -> ModelSource:
    """The model with the PEFT adapter `name` loaded, as it was at the start of a run that began from that adapter."""
    settings = PeftSettings(peft_scheme="lora", restore_from_path=name, allow_other_base=True)
    return with_adapters(source, settings, seed=0) if name else source


def describe_adapters(source: ModelSource) -> str:
    """A summary of the adapters' sizes and placement, which checkpoints store so that it can be compared."""
    spec = source.spec
    if not spec.adapters:
        return "no adapters"
    sizes = ", ".join(sorted({f"rank {each.rank} and scale {each.scale:g}" for each in spec.adapters.values()}))
    text = f"adapters of {sizes} on {len(spec.adapters)} projections ({_digest(sorted(spec.adapters))})"
    for table, ids in spec.trained_tokens.items():
        text += f" and on {len(ids)} {table} rows ({_digest(ids)})"
    return text


def _digest(names: Iterable[object]) -> str:
    return hashlib.sha256(" ".join(map(str, names)).encode()).hexdigest()[:8]


def without_idle_adapters(source: ModelSource) -> ModelSource:
    """Drop the adapters if they initially have no effect, which gives the same outputs with less compute."""
    spec, start = source.spec, source.added
    products = (start[each.a].any() and start[f"{name}.lora_b"].any() for name, each in spec.adapters.items())
    if any(products) or any(start[f"{table}.deltas"].any() for table in spec.trained_tokens):
        return source
    return replace(source, spec=spec.without_lora())


def merged(
    spec: ModelSpec, frozen: Iterable[tuple[str, Tensor]], trained: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Merge the trained LoRA weights into a stream of full fp32 base tensors, in place."""
    for name, tensor in frozen:
        module = name.removesuffix(".weight")
        if adapter := spec.adapters.get(module):
            tensor.addmm_(trained[f"{module}.lora_b"], trained[adapter.a], alpha=adapter.scale)
        if ids := spec.trained_tokens.get(module):
            tensor[list(ids)] += trained[f"{module}.deltas"]
        yield name, trained.get(name, tensor)


def merged_reader(source: ModelSource, dtype: torch.dtype) -> PartReader:
    """Reads parts of what `merged` would give for `source`. A quantised base is rounded from `dtype`, as it ran."""
    spec, read, shapes = source.spec, source.part_reader(), source.spec.shapes()
    quantized = spec.quantized()

    def whole(name: str) -> Tensor:
        return read(Part.of(name, shapes[name]))

    def read_merged(part: Part) -> Tensor:
        if part.name in quantized:
            (matrix := QuantizedMatrix([part], dtype, torch.device("cpu"))).load(read)
        values = (matrix.values() if part.name in quantized else read(part)).to(torch.float32, copy=True)
        module, rows, columns = part.name.removesuffix(".weight"), part.slices[0], part.slices[-1]
        if adapter := spec.adapters.get(module):
            values.addmm_(whole(f"{module}.lora_b")[rows], whole(adapter.a)[:, columns], alpha=adapter.scale)
        if module in spec.trained_tokens:
            ids = torch.tensor(spec.trained_tokens[module]) - rows.start
            here = (ids >= 0) & (ids < len(values))
            values[ids[here]] += whole(f"{module}.deltas")[here, columns]
        return values

    return read_merged
