"""Compatibility with NeMo-Aligner's keys: those that have another name here, have no effect, or are unsupported."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from nemo_aligner.errors import InputError

ROW_KEYS = "m(?:ax|in)_seq_length|prompt_template|label_key|add_(?:bos|eos|sep)|truncation_(?:field|method)"
"""A pattern for the keys of a `*_ds` section that control how rows become tokens."""

# Keys that NeMo-Aligner itself renamed -> their current name. Using an old name logs a notice.
RENAMED = {"inference.micro_batch_size": "inference.inference_micro_batch_size"}

# Pattern -> our key, where <a> is the algorithm's section. An alias applies only to commands that have our key.
_ALIASES = {
    **{re.escape(old): new for old, new in RENAMED.items()},
    r"model\.restore_from_path|rm_model_file": "pretrained_checkpoint.restore_from_path",
    r"name": "exp_manager.name",
    r"(model\.)?precision": "trainer.precision",
    r"trainer\.gradient_clip_val": "trainer.<a>.gradient_clip_val",
    r"model\.(\w+\.trt_llm\.\w+)": r"trainer.\1",
    r"trainer\.max_time": "exp_manager.max_time_per_run",
    r"model\.resume_from_checkpoint": "exp_manager.resume_from_checkpoint",
    r"trainer\.rm\.train_random_sampler": "model.data.shuffle",
    r"trainer\.rm\.val_random_sampler": "model.data.validation_shuffle",
    r"model\.data\.(train|validation)_ds\.file_(?:path|names)": r"model.data.data_prefix.\1",
    r"model\.data\.train_ds\.((?:micro|global)_batch_size)": r"model.\1",
    rf"model\.data\.train_ds\.({ROW_KEYS}|drop_last)": r"model.data.\1",
    r"model\.data\.validation_ds\.global_batch_size": "model.data.validation_batch_size",
    r"model\.data\.validation_ds\.micro_batch_size": "model.forward_micro_batch_size",
    r"model\.data\.validation_ds\.drop_last": "model.data.validation_drop_last",
    r"model\.\w+\.sampling_params\.add_BOS": "model.data.add_bos",
    r"model\.(loss_func|loss_mask_val)": r"model.regression.\1",
    r"model\.reward_(standardization\.\w+)": r"reward.\1",
    r"model\.(?:ppo|reinforce|rs|grpo|chord)\.(forward_micro_batch_size)": r"model.\1",
    r"model\.(?:dpo|kto|spin)\.log_prob_(forward_micro_batch_size)": r"model.\1",
    r"model\.moe_aux_loss_coeff": "model.router_aux_loss_coef",
}

# NeMo-Aligner's other limits on sequence length. If a command lacks such a key, the value lowers the first of
# `LENGTH_KEYS` that it has.
LENGTH_CAPS = ("model.data.seq_length", "model.max_position_embeddings")
LENGTH_KEYS = ("model.data.max_seq_length", "model.encoder_seq_length")

# NeMo-Aligner's files make these interpolations of the algorithm's own keys, which take precedence. A number given for
# one is therefore forwarded to the key that it points at.
MIRRORED = ("trainer.max_steps", "trainer.max_epochs")

_NULL_IS_DEFAULT = r"model\.data\.prompt_template|start_from_idx|trainer\.\w+\.limit_(train|val)_batches"

# Section -> the keys that are set to false when the section is set to null.
SWITCHES = {"exp_manager": ("create_checkpoint_callback", "create_tensorboard_logger", "create_wandb_logger")}

# (key, value) -> the value to use instead, and a notice if the meaning changes.
_NO_FP16 = (None, "there is no fp16; this runs in bf16 if the GPU has it, else in 32")
_MONITOR = "exp_manager.checkpoint_callback_params.monitor"
_SUBSTITUTES: dict[tuple[str, str], tuple[Any, str | None]] = {
    ("trainer.precision", "16"): _NO_FP16,
    ("trainer.precision", "16-mixed"): _NO_FP16,
    (_MONITOR, "validation_loss"): ("val_loss", None),
    ("exp_manager.early_stopping_callback_params.monitor", "validation_loss"): ("val_loss", None),
    ("exp_manager.early_stopping_callback_params.monitor", "val_global_rewards"): ("val_rewards", None),
    (_MONITOR, "val_global_rewards"): ("val_rewards", None),
}

# Keys that are ignored: internals of Megatron, Lightning, Apex, Transformer Engine and TensorRT-LLM, and keys that
# NeMo-Aligner never read.
_NO_EFFECT = (
    r"hydra\..+|trainer\.(accelerator|logger|enable_checkpointing|use_distributed_sampler)",
    r"trainer\.\w+\.(model_[gm]bs|rollout_batch_seq_length|trt_model_dir)",
    r"trainer\.\w+\.(batch_iterator\.\w+|flask_server\.enable|pad_sequence_length_to_multiple)",
    r"(trainer|model)\.\w+\.trt_llm\.(max_input_len|max_input_tokens|seed|model_type|unload_engine_train)",
    r"(model|critic)\.(mcore_gpt|megatron_amp_O2|sync_batch_comm|gradient_as_bucket_view)",
    r"model\.(use_flash_attention|dist_ckpt_\w+|ub_tp_comm_overlap(_cfg(\..+)?)?|save_nemo_on_validation_end)",
    r"model\.(use_tp_pp_dp_mapping|pipeline_model_parallel_split_rank)",
    r"model\.(tp_comm_\w+|moe_token_dispatcher_type|moe_grouped_gemm)",
    r"model\.activations_checkpoint_(granularity|method|num_layers|layers_per_pipeline)",
    r"model\.(answer_only_loss|forward_mbs|enable_nge|overwrite_base_config\..+)",
    r"(model|critic)\.(force_head_dtype|output_sequence|share_embeddings_and_output_weights)",
    r"critic\.(seed|encoder_seq_length|reward_model_type|regression\.(num_attributes|merge_attributes))",
    r"model\.offload_adam_states|(model|model\.\w+|critic)\.combine_rm_and_critic_server",
    r"model\.\w+\.val_rollout_micro_batch_size|model\.reinforce\.(entropy_bonus|ratio_eps)",
    r"remote_(critic_)?rm\.pad_to_length|(inference|trainer\.ppo)\.strip_sequence_length_to_multiple",
    r"trainer\.(rs|reinforce)\.inference_micro_batch_size",
    r"(model|critic)\.optim\.(bucket_cap_mb|overlap_grad_sync|overlap_param_sync|contiguous_grad_buffer)",
    r"model\.\w+\.sampling_params\.(all_probs|compute_logprob)",
    r"model\.data\.(chat|num_workers|skip_warmup|dataloader_type|shuffle_documents|eod_mask_loss)",
    r"model\.data\.(pad_length_to_multiple_of|n_examples_per_chunk(\.\w+)?)",
    rf"model\.data\.validation_ds\.({ROW_KEYS})",  # validation rows are tokenised as training rows are
    r"(model\.data\.\w+_ds|data\.data)\.(memmap_workers|index_mapping_dir|hf_dataset|output_original_text|shuffle)",
    r"(model\.data\.\w+_ds|data\.data)\.(pad_to_max_length|packed_sequence)",
    r"exp_manager\.checkpoint_callback_params\.(model_parallel_size|always_save_nemo|filename)",
    r"exp_manager\.early_stopping_callback_params\.(verbose|strict|check_finite|check_on_train_epoch_end)",
    r"exp_manager\.early_stopping_callback_params\.log_rank_zero_only",
)

NOT_TRAINED = (
    r"name|trainer\.(max_(steps|epochs|time)|gradient_clip_val)|exp_manager(\..+)?"
    r"|model\.(seed|resume_from_checkpoint|global_batch_size|(hidden|attention|ffn)_dropout|optim\..+)"
)
"""The shared keys that have no effect on a command that trains nothing."""

_ARCHITECTURE = (
    r"(num_layers|hidden_size|ffn_hidden_size|num_attention_heads|num_query_groups|kv_channels|activation"
    r"|normalization|layernorm_epsilon|rotary_\w+|position_embedding_type|seq_len_interpolation_factor|tokenizer\b.*)"
)

# Pattern -> the values that are harmless and ignored, and the error message for any other value.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    r"(.*\.)?add_EOS": ((), "this key was removed; train the reward model with model.data.append_eod instead"),
    r"model\.peft\.lora_tuning\.(weight_tying|position_embedding_strategy)": (
        (False, None),
        "each layer has its own adapters; leave this key out",
    ),
    r"model\.peft\.restore_from_ckpt\.\w+": ((None,), "give a PEFT folder as model.peft.restore_from_path"),
    r"model\.dpo\.average_log_probs": (
        (False, None),
        "this key was split; set model.dpo.preference_average_log_probs and model.dpo.sft_average_log_probs",
    ),
    r"model\.data\.reset_(position_ids|attention_mask)": (
        (False, None),
        "a row is one sequence, whatever end tokens it holds; give each document its own row, and leave this key out",
    ),
    r"exp_manager\.early_stopping_callback_params\.(stopping|divergence)_threshold": (
        (None,),
        "early stopping has only patience and min_delta. For a threshold, pass a callback; see docs/start/python.md",
    ),
    r"model\.data\.data_impl": (
        ("jsonl", "json", "packed_jsonl", "chunked_jsonl", None),
        "Megatron's .bin and .idx files are not read. Convert each pair with `python "
        "examples/nlp/data/mmap_to_jsonl.py --input-prefix PREFIX --tokenizer_path MODEL --output-file FILE.jsonl`, "
        "and set data_impl=jsonl",
    ),
    r"model\.inference\.strategy(\..+)?": (
        (None,),
        "NeMo's generation strategies cannot run here; set model.inference.sampling_params",
    ),
    rf"model\.(overwrite_base_config\.)?{_ARCHITECTURE}": (
        (False, None),
        "the model's own files decide this; to change it, edit config.json or the tokenizer in a copy of its folder",
    ),
}


def alias_of(key: str, own: Iterable[tuple[str, str]], idle: Iterable[str]) -> str | None:
    """Our name for a NeMo-Aligner key, or None. A command's `own` aliases and `idle` keys override the shared ones."""
    shared = () if any(re.fullmatch(pattern, key) for pattern in idle) else _ALIASES.items()
    return next((m.expand(new) for old, new in (*own, *shared) if (m := re.fullmatch(old, key))), None)


def has_no_effect(key: str, value: Any, own: Iterable[str]) -> bool:
    """Whether the setting can be ignored. Raises if it asks for an unsupported feature."""
    for pattern, (harmless, advice) in _UNSUPPORTED.items():
        if re.fullmatch(pattern, key):
            if value not in harmless:
                raise InputError(f"{key}={value}: {advice}")
            return True
    return any(re.fullmatch(pattern, key) for pattern in (*own, *_NO_EFFECT))


def substitute(key: str, value: Any) -> tuple[Any, str | None]:
    """Replace a legacy value, such as fp16. Returns the value to use, and a notice if the meaning changes."""
    other, reason = _SUBSTITUTES.get((key, str(value)), (value, None))
    return other, reason and f"{key}={value}: {reason}"


def asks_for_default(key: str, value: Any) -> bool:
    """Whether a null means "use the default". NeMo-Aligner's files write null for some keys that need a value here."""
    return value is None and re.fullmatch(_NULL_IS_DEFAULT, key) is not None


def check_validation_keys(values: Mapping[str, Any]) -> None:
    """Refuse `validation_ds` keys that differ from the training ones, since both splits are tokenised alike."""
    for name in ("prompt_template", "label_key", "add_bos", "add_eos", "add_sep", "max_seq_length"):
        wanted, used = values.get(f"model.data.validation_ds.{name}"), values.get(f"model.data.{name}")
        if None not in (wanted, used) and wanted != used:
            raise InputError(
                f"model.data.validation_ds.{name}={wanted}: validation rows are tokenised as training rows are, "
                f"with {used!r}. Leave this key out, or set model.data.train_ds.{name} too"
            )
