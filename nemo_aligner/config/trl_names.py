"""Our keys for the fields of TRL's config classes, for error messages. Imports nothing heavy."""

from typing import NamedTuple


class TrlHint(NamedTuple):
    keys: str
    """Our keys, with spaces between. The first that the command has applies. `<a>` is the command's section."""
    note: str = ""


_BATCH = TrlHint(
    "model.global_batch_size",
    "It is per_device_train_batch_size x gradient_accumulation_steps x devices. "
    "To limit memory, set model.micro_batch_tokens.",
)
_ALWAYS = TrlHint("", "It is always on here; leave it out.")
_EARLY_STOPPING = "Also set exp_manager.create_early_stopping_callback=true."
_BETAS = TrlHint("model.optim.betas", "It takes both, as [0.9,0.999].")
_KEYS = {
    "model_name_or_path": "pretrained_checkpoint.restore_from_path",
    "teacher_model_name_or_path": "teacher.restore_from_path",
    "dataset_name": "input_path model.data.data_prefix.train",
    "output_dir": "exp_manager.explicit_log_dir",
    "run_name": "exp_manager.name",
    "seed": "model.seed",
    "learning_rate": "model.optim.lr",
    "optim": "model.optim.name",
    "weight_decay": "model.optim.weight_decay",
    "adam_epsilon": "model.optim.eps",
    "warmup_steps": "model.optim.sched.warmup_steps",
    "warmup_ratio": "model.optim.sched.warmup_ratio",
    "load_best_model_at_end": "exp_manager.checkpoint_callback_params.save_best_model=true",
    "lr_scheduler_type": "model.optim.sched.name",
    "num_train_epochs": "trainer.max_epochs",
    "max_steps": "trainer.max_steps",
    "eval_steps": "trainer.<a>.val_check_interval",
    "eval_strategy": "trainer.<a>.val_check_interval",
    "save_steps": "trainer.<a>.save_interval",
    "save_strategy": "trainer.<a>.save_interval",
    "max_grad_norm": "trainer.<a>.gradient_clip_val",
    "save_total_limit": "exp_manager.checkpoint_callback_params.save_top_k",
    "metric_for_best_model": "exp_manager.checkpoint_callback_params.monitor",
    "greater_is_better": "exp_manager.checkpoint_callback_params.mode=max",
    "report_to": "exp_manager.create_wandb_logger=true",
    "per_device_eval_batch_size": "model.forward_micro_batch_size",
    "dataloader_drop_last": "model.data.drop_last",
    "shuffle_dataset": "model.data.shuffle",
    "max_length": "model.encoder_seq_length",
    "bf16": "trainer.precision=bf16",
    "dtype": "trainer.precision",
    "gradient_checkpointing": "model.activations_checkpoint_granularity=full",
    "fsdp": "model.shard_weights=true",
    "deepspeed": "model.shard_weights=true",
    "router_aux_loss_coef": "model.router_aux_loss_coef",
    "chat_template_path": "model.data.chat_template",
    "chat_template_kwargs": "model.data.chat_template_kwargs",
    "dataset_text_field": "model.data.columns={text:NAME}",
    "use_peft": "model.peft.peft_scheme=lora",
    "lora_r": "model.peft.lora_tuning.adapter_dim",
    "lora_alpha": "model.peft.lora_tuning.alpha",
    "lora_dropout": "model.peft.lora_tuning.adapter_dropout",
    "lora_target_modules": "model.peft.lora_tuning.target_modules",
    "load_in_4bit": "model.quantization=nf4",
    "beta": "model.<a>.ref_policy_kl_penalty model.<a>.kl_penalty trainer.<a>.initial_policy_kl_penalty model.<a>.beta",
    "loss_type": "model.<a>.loss_type model.<a>.preference_loss",
    "desirable_weight": "model.<a>.desirable_loss_weight",
    "undesirable_weight": "model.<a>.undesirable_loss_weight",
    "num_generations": "model.<a>.num_rollouts_per_prompt eval.num_responses steerlm2.num_responses",
    "max_completion_length": "model.<a>.length_params.max_length",
    "max_new_tokens": "model.<a>.length_params.max_length",
    "mask_truncated_completions": "model.<a>.mask_unfinished",
    "reward_weights": "reward.weights",
    "epsilon": "model.<a>.ratio_eps",
    "epsilon_high": "model.<a>.ratio_eps_high",
    "num_ppo_epochs": "model.<a>.num_iterations",
    "entropy_coef": "model.<a>.entropy_bonus",
    "use_vllm": "model.<a>.backend=vllm",
    "vllm_server_base_url": "model.<a>.generation_url",
    "vllm_gpu_memory_utilization": "model.<a>.vllm.gpu_memory_utilization",
    "num_completions_to_print": "model.<a>.num_logged_samples",
    **{name: f"model.<a>.sampling_params.{name}" for name in ("temperature", "top_p", "top_k", "repetition_penalty")},
    **{name: f"model.<a>.{name}" for name in ("num_iterations", "scale_rewards", "importance_sampling_level")},
    **{name: f"model.<a>.{name}" for name in ("sapo_temperature_pos", "sapo_temperature_neg", "max_staleness")},
}
TRL_NAMES = {name: TrlHint(keys) for name, keys in _KEYS.items()} | {
    "per_device_train_batch_size": _BATCH,
    "gradient_accumulation_steps": _BATCH,
    "early_stopping_patience": TrlHint("exp_manager.early_stopping_callback_params.patience", _EARLY_STOPPING),
    "early_stopping_threshold": TrlHint("exp_manager.early_stopping_callback_params.min_delta", _EARLY_STOPPING),
    "adam_beta1": _BETAS,
    "adam_beta2": _BETAS,
    "generation_batch_size": TrlHint("model.<a>.num_rollout_samples", "It counts prompts: divide by num_generations."),
    "max_tool_calling_iterations": TrlHint("model.<a>.max_turns", "It counts the assistant's turns, so add one."),
    "model_revision": TrlHint("", "Write --model owner/name@revision."),
    "resume_from_checkpoint": TrlHint("exp_manager.resume_from_checkpoint", "The same --out resumes without it."),
    "fp16": TrlHint("trainer.precision=bf16", "There is no fp16."),
    "logging_steps": TrlHint("", "Every step is logged here; leave it out."),
    **dict.fromkeys(("packing", "padding_free", "assistant_only_loss", "completion_only_loss"), _ALWAYS),
    "precompute_ref_log_probs": _ALWAYS,
}
