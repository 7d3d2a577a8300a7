# Distillation on Dolly, from stored logits or from --teacher.
pretrained_checkpoint:
  restore_from_path: HuggingFaceTB/SmolLM2-135M-Instruct

model:
  global_batch_size: 8
  optim:
    lr: 5.0e-5
