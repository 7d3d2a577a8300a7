# DPO on Anthropic's helpfulness pairs.
pretrained_checkpoint:
  restore_from_path: distilbert/distilgpt2

model:
  global_batch_size: 16
  optim:
    lr: 3.0e-5
  dpo:
    ref_policy_kl_penalty: 0.1
