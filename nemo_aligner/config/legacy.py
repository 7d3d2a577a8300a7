"""NeMo-Aligner's keys that have another name here, no effect, or no counterpart."""

import re
from collections.abc import Iterable
from typing import Any

from nemo_aligner.errors import InputError

# Pattern -> our key.
_ALIASES = {
    r"model\.restore_from_path|rm_model_file": "pretrained_checkpoint.restore_from_path",
    r"trainer\.max_time": "exp_manager.max_time_per_run",
    r"trainer\.rm\.train_random_sampler": "model.data.shuffle",
    r"model\.data\.(train|validation)_ds\.file_path": r"model.data.data_prefix.\1",
    r"model\.data\.train_ds\.((?:micro|global)_batch_size)": r"model.\1",
    r"model\.data\.train_ds\.(m(?:ax|in)_seq_length|drop_last|prompt_template|label_key|add_[be]os)": r"model.data.\1",
    r"model\.data\.validation_ds\.global_batch_size": "model.data.validation_batch_size",
    r"model\.data\.validation_ds\.drop_last": "model.data.validation_drop_last",
    r"model\.data\.seq_length": "model.data.max_seq_length",
    r"model\.\w+\.sampling_params\.add_BOS": "model.data.add_bos",
    r"model\.(loss_func|loss_mask_val)": r"model.regression.\1",
    r"model\.reward_(standardization\.\w+)": r"reward.\1",
    r"model\.(?:ppo|reinforce|rs|grpo|chord)\.(forward_micro_batch_size)": r"model.\1",
    r"model\.(?:dpo|kto|spin)\.log_prob_(forward_micro_batch_size)": r"model.\1",
    r"model\.moe_aux_loss_coeff": "model.router_aux_loss_coef",
}

# Internals of Megatron, Lightning, Apex, Transformer Engine and TensorRT-LLM, and keys that nothing ever read.
_NO_EFFECT = (
    r"trainer\.(accelerator|logger|enable_checkpointing|use_distributed_sampler)",
    r"trainer\.\w+\.(model_[gm]bs|rollout_batch_seq_length|trt_model_dir|val_random_sampler)",
    r"trainer\.\w+\.(batch_iterator\.\w+|flask_server\.enable|pad_sequence_length_to_multiple)",
    r"trainer\.\w+\.trt_llm\.(max_input_len|seed|model_type|unload_engine_train)",
    r"(model|critic)\.(mcore_gpt|megatron_amp_O2|sync_batch_comm|gradient_as_bucket_view)",
    r"model\.(use_flash_attention|dist_ckpt_\w+|ub_tp_comm_overlap_cfg|save_nemo_on_validation_end)",
    r"model\.activations_checkpoint_layers_per_pipeline",
    r"model\.(answer_only_loss|forward_mbs|enable_nge|overwrite_base_config\..+)",
    r"(model|critic)\.(force_head_dtype|output_sequence|share_embeddings_and_output_weights)",
    r"critic\.(seed|encoder_seq_length|reward_model_type|regression\.(num_attributes|merge_attributes))",
    r"(model|model\.\w+|critic)\.(offload_adam_states|combine_rm_and_critic_server)",
    r"model\.\w+\.val_rollout_micro_batch_size|model\.reinforce\.(entropy_bonus|ratio_eps)",
    r"remote_(critic_)?rm\.pad_to_length|(inference|trainer\.ppo)\.strip_sequence_length_to_multiple",
    r"trainer\.(rs|reinforce)\.inference_micro_batch_size",
    r"(model|critic)\.optim\.(bucket_cap_mb|overlap_grad_sync|contiguous_grad_buffer)",
    r"model\.\w+\.sampling_params\.(all_probs|compute_logprob)",
    r"model\.data\.(chat|num_workers|skip_warmup|dataloader_type|shuffle_documents)",
    r"model\.data\.(pad_length_to_multiple_of|n_examples_per_chunk(\.\w+)?|\w+_ds\.packed_sequence)",
    r"model\.(dpo\.average_log_probs|inference\.strategy(\..+)?)",
    r"data\.(chat|num_workers|sample|data\.((micro|global)_batch_size|drop_last))",
    r"model\.data\.(eod_mask_loss|reset_position_ids|reset_attention_mask)",
    r"(model\.data\.\w+_ds|data\.data)\.(memmap_workers|index_mapping_dir|hf_dataset|output_original_text|shuffle)",
    r"(model\.data\.\w+_ds|data\.data)\.(pad_to_max_length|truncation_field|truncation_method)",
    r"model\.data\.validation_ds\.(micro_batch_size|m(ax|in)_seq_length|prompt_template|label_key|add_[be]os)",
    r"exp_manager\.checkpoint_callback_params\.(model_parallel_size|always_save_nemo|save_best_model|filename)",
)

# Pattern -> the values that ask for nothing, and what to say about any other.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    r".*\.add_EOS": ((), "this key was removed; train the reward model with model.data.append_eod instead"),
    r"model\.peft\.lora_tuning\.(weight_tying|position_embedding_strategy)": (
        (False, None),
        "each layer has its own adapters",
    ),
    r"model\.peft\.restore_from_ckpt\.\w+": ((None,), "give a PEFT folder as model.peft.restore_from_path"),
    r"model\.data\.data_impl": (("jsonl", "json", "packed_jsonl", "chunked_jsonl"), "convert the data to JSON Lines"),
    r"model\.data\.sample": ((False,), "set trainer.max_steps; the data repeats until it is reached"),
    r"model\.data\.apply_ftfy": ((False,), "repair the text before training"),
    r"(model\.data\.\w+_ds|data\.data)\.add_sep": ((False,), "put the separator in model.data.prompt_template"),
}


def alias_of(key: str, own: Iterable[tuple[str, str]] = ()) -> str | None:
    """Our name for one of upstream's keys."""
    return next((m.expand(new) for old, new in (*own, *_ALIASES.items()) if (m := re.fullmatch(old, key))), None)


def has_no_effect(key: str, value: Any, own: Iterable[str] = ()) -> bool:
    """Whether the setting can be ignored. Raises if it asks for something that would not happen."""
    for pattern, (harmless, advice) in _UNSUPPORTED.items():
        if re.fullmatch(pattern, key):
            if value not in harmless:
                raise InputError(f"{key}={value}: {advice}")
            return True
    return any(re.fullmatch(pattern, key) for pattern in (*own, *_NO_EFFECT))
