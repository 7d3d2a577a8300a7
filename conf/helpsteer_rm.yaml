# SteerLM's attribute model, on the rows of `nemo-aligner steerlm regression`.
pretrained_checkpoint:
  restore_from_path: distilbert/distilgpt2

trainer:
  max_epochs: 2

model:
  global_batch_size: 8
  optim:
    lr: 1.0e-4
