# SFT of a 70B model on 4 nodes of 8 GPUs with 80 GB each. Add --train, --val and --out.
# Not yet run: `--dry-run` says that it fits, and the learning rate is a common choice and not a tuned one.
pretrained_checkpoint:
  restore_from_path: meta-llama/Llama-3.1-70B-Instruct

trainer:
  num_nodes: 4
  devices: 8
  gpu_memory_gib: 79

model:
  encoder_seq_length: 4096
  global_batch_size: 128
  micro_batch_tokens: 4096
  tensor_model_parallel_size: 8
  pipeline_model_parallel_size: 4
  sequence_parallel: true
  optim:
    lr: 2.0e-6

exp_manager:
  export_dtype: bfloat16
