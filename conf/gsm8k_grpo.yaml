# GRPO on word problems: add --model, --train gsm8k.jsonl and --reward math.
model:
  optim:
    lr: 1.0e-6
  grpo:
    num_rollout_samples: 32
    num_rollouts_per_prompt: 8
    ratio_eps_high: 0.28
    length_params:
      max_length: 256
