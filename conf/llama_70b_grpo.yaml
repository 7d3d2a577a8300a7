# GRPO of a 70B model on 8 nodes of 8 GPUs with 80 GB each. Add --train, --reward and --out.
# Not yet run: `--dry-run` says that it fits, and the learning rate is a common choice and not a tuned one.
pretrained_checkpoint:
  restore_from_path: meta-llama/Llama-3.1-70B-Instruct

trainer:
  num_nodes: 8
  devices: 8
  gpu_memory_gib: 79

model:
  encoder_seq_length: 4096
  global_batch_size: 512
  tensor_model_parallel_size: 8
  pipeline_model_parallel_size: 2
  sequence_parallel: true
  activations_checkpoint_granularity: full
  optim:
    lr: 5.0e-7
  grpo:
    num_rollout_samples: 64
    num_rollouts_per_prompt: 8
    rollout_micro_batch_size: 64
    length_params:
      max_length: 2048

exp_manager:
  export_dtype: bfloat16
