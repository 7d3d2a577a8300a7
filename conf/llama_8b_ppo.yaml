# PPO with four 8B models on one node of 8 GPUs with 80 GB each. Add --train, --reward and --out.
# Not yet run: `--dry-run` says that it fits, and the learning rate is a common choice and not a tuned one.
pretrained_checkpoint:
  restore_from_path: meta-llama/Llama-3.1-8B-Instruct

trainer:
  devices: 8
  gpu_memory_gib: 79

model:
  encoder_seq_length: 2048
  global_batch_size: 128
  tensor_model_parallel_size: 8
  sequence_parallel: true
  optim:
    lr: 5.0e-7
  ppo:
    num_rollout_samples: 128
    length_params:
      max_length: 1024

critic:
  global_batch_size: 128
  tensor_model_parallel_size: 8
  sequence_parallel: true

exp_manager:
  export_dtype: bfloat16
