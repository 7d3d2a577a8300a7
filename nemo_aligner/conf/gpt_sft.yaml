# Base config of `nemo-aligner sft`. docs/keys.md lists every key.
model:
  global_batch_size: 16
  optim:
    lr: 3.0e-5
    weight_decay: 0.01
    sched:
      name: CosineAnnealing
