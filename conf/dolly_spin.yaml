# SPIN on Dolly.
pretrained_checkpoint:
  restore_from_path: HuggingFaceTB/SmolLM2-135M-Instruct

trainer:
  spin:
    max_iterations: 2
    limit_train_batches: 3
    val_check_interval: 1.0

model:
  global_batch_size: 16
  optim:
    lr: 5.0e-6
  spin:
    ref_policy_kl_penalty: [0.1, 0.5]
    length_params:
      max_length: 48
