# SteerLM 2.0, on the rows of `nemo-aligner steerlm sample`. Give the model that sampled them as --model.
model:
  global_batch_size: 4
  optim:
    lr: 5.0e-6
