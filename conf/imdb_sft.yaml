# Stage 1 of examples/imdb/run.sh: adapt distilgpt2 to the openings of film reviews.
pretrained_checkpoint:
  restore_from_path: distilbert/distilgpt2

model:
  global_batch_size: 16
  optim:
    lr: 1.0e-4
  data:
    add_eos: false  # an opening is not a whole review
