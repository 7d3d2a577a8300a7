# Teach a SteerLM model its verbosity label, on short and long answers to the same prompts. examples/offline/run.sh
# runs it. Adapters take the high rate that this needs.
trainer:
  max_epochs: 3

model:
  global_batch_size: 6
  encoder_seq_length: 56
  loss_mean: sequence
  optim:
    lr: 1.5e-3
  data:
    overlong: truncate
  peft:
    peft_scheme: lora
    lora_tuning:
      target_modules: [attention]
      adapter_dim: 16
      alpha: 32
