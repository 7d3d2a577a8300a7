# Stage 2 of examples/imdb/run.sh: prefer a positive review to a negative one.
model:
  global_batch_size: 8
  optim:
    lr: 1.0e-4
