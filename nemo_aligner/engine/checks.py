"""Checks that a parallel layout suits the model and the job, before any weights load."""

from nemo_aligner.engine.megatron import limits
from nemo_aligner.engine.settings import EngineSettings, LayoutSettings
from nemo_aligner.errors import InputError
from nemo_aligner.models.source import ModelSource


def check_layout(layout: LayoutSettings, source: ModelSource, ranks: int, section: str = "model") -> None:
    """Refuse a layout that cannot run this model on `ranks` ranks. `section` prefixes the keys in messages."""
    tp, pp = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    tp_key, pp_key = f"{section}.tensor_model_parallel_size", f"{section}.pipeline_model_parallel_size"
    if tp > source.info.kv_heads:
        raise InputError(f"{tp_key}={tp} exceeds the model's {source.info.kv_heads} key-value heads; use at most that")
    if pp > source.info.layers:
        raise InputError(f"{pp_key}={pp} exceeds the model's {source.info.layers} layers; use at most that")
    cp_key = f"{section}.context_parallel_size={layout.context_parallel_size}"
    if layout.context_parallel_size > 1 and (reason := source.spec.why_rows_stay_together):
        raise InputError(f"{source.files.name} cannot run with {cp_key}: {reason}. Leave it at 1")
    if ranks % layout.team_size:
        sizes = [f"{tp_key}={tp}", *([cp_key] if layout.context_parallel_size > 1 else []), f"{pp_key}={pp}"]
        raise InputError(
            f"{' x '.join(sizes)} needs a multiple of {layout.team_size} ranks, but the job has {ranks}. "
            f"Use --devices {layout.team_size}, or change the sizes"
        )
    if layout.engine == "megatron":
        if layout.shard_weights:
            raise InputError(f"{section}.shard_weights needs {section}.engine=torch; set that, or turn it off")
        limits.check_layout(layout, source.tuned_spec(f"{section}.engine=megatron"), ranks, section)
        return
    for key in ("virtual_pipeline_model_parallel_size", "expert_model_parallel_size"):
        if (size := getattr(layout, key) or 1) > 1:
            raise InputError(f"{section}.{key}={size} needs {section}.engine=megatron; set that, or leave it at 1")
    if not source.info.is_tuned:
        _check_transformers_layout(layout, source, section)


def _check_transformers_layout(layout: LayoutSettings, source: ModelSource, section: str) -> None:
    from nemo_aligner.models.transformers.fallbacks import layout_failure  # it imports much of Transformers

    tp, pp = layout.tensor_model_parallel_size, layout.pipeline_model_parallel_size
    if layout.sequence_parallel and tp > 1:
        source.tuned_spec(f"{section}.sequence_parallel")
    for sizes in dict.fromkeys([(tp, 1), (1, pp), (tp, pp)]):
        if reason := layout_failure(source.spec, *sizes):
            named = zip(("tensor", "pipeline"), sizes, strict=True)
            keys = " with ".join(f"{section}.{kind}_model_parallel_size={size}" for kind, size in named if size > 1)
            raise InputError(
                f"{source.files.name} cannot run with {keys}: {reason}. Use another size, or data parallelism"
            )


def check_training(settings: EngineSettings, source: ModelSource, ranks: int, section: str = "model") -> None:
    """Check the layout as `check_layout` does, and also the settings that only training uses."""
    check_layout(settings, source, ranks, section)
    if settings.router_aux_loss_coef and not source.info.experts:
        raise InputError(f"{section}.router_aux_loss_coef is set, but the model has no experts; leave it at 0")
    for key in ("router_aux_loss_coef", "hidden_dropout", "ffn_dropout"):
        if getattr(settings, key):
            source.tuned_spec(f"{section}.{key}")
    if settings.attention_dropout and not source.spec.uses_our_attention:
        raise InputError(f"{source.files.name} runs on its own attention, so {section}.attention_dropout must be 0")
    if settings.expert_model_parallel_size > 1 and not source.info.experts and section == "model":
        raise InputError("model.expert_model_parallel_size is set, but the model has no experts; leave it at 1")
    if settings.engine == "megatron":
        limits.check_training(settings, source.tuned_spec(f"{section}.engine=megatron"), section)
