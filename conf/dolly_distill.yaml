# Distillation on Dolly, from stored logits or from --teacher. examples/offline/run.sh runs both.
pretrained_checkpoint:
  restore_from_path: HuggingFaceTB/SmolLM2-135M-Instruct

model:
  global_batch_size: 8
  optim:
    lr: 5.0e-5
