# KTO on answers marked good or bad.
pretrained_checkpoint:
  restore_from_path: HuggingFaceTB/SmolLM2-135M-Instruct

model:
  global_batch_size: 8
  optim:
    lr: 1.0e-5
  kto:
    ref_policy_kl_penalty: 0.1
