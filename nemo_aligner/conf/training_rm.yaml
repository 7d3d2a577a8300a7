# Base config of `nemo-aligner rm`. docs/keys.md lists every key.
model:
  global_batch_size: 16
  optim:
    lr: 3.0e-5
    sched:
      name: CosineAnnealing
