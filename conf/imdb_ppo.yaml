# Stage 3 of examples/imdb/run.sh: continue the first words of a review as the reward model likes.
trainer:
  max_steps: 60
  ppo:
    initial_policy_kl_penalty: 0.1
    use_absolute_kl: false
    critic_warmup_steps: 2
    val_check_interval: 20

model:
  global_batch_size: 16
  optim:
    lr: 3.0e-5
    sched:
      min_lr: 1.0e-5
  ppo:
    num_rollout_samples: 32
    mask_unfinished: false  # a continuation of a fixed length never ends by itself
    length_params:
      max_length: 24

critic:
  optim:
    lr: 2.0e-5
