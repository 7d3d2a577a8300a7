# Base config of `nemo-aligner kto`. docs/keys.md lists every key.
model:
  global_batch_size: 16
  optim:
    lr: 9.0e-6
    sched:
      name: CosineAnnealing
