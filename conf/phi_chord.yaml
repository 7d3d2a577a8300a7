# CHORD-phi: a small, constant share of the expert's answers, mostly of the tokens that the policy is unsure of.
model:
  optim:
    lr: 1.0e-6
  chord:
    num_rollout_samples: 32
    num_rollouts_per_prompt: 8
    expert_batch_size: 64
    enable_phi_function: true
    mu_warmup_steps: 0
    mu_decay_steps: 0
    mu_peak: 0.1
    mu_valley: 0.1
