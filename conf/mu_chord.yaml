# CHORD-mu: begin mostly with the expert's answers, and hand over to the reward in 200 steps.
model:
  optim:
    lr: 1.0e-6
  chord:
    num_rollout_samples: 32
    num_rollouts_per_prompt: 8
    expert_batch_size: 64
    enable_phi_function: false
    mu_warmup_steps: 0
    mu_decay_steps: 200
    mu_peak: 0.9
    mu_valley: 0.05
