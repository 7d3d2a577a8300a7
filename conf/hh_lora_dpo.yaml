# DPO on the same pairs, through adapters on every linear layer.
defaults: [hh_dpo]

model:
  optim:
    lr: 2.0e-4
  peft:
    peft_scheme: lora
    lora_tuning:
      target_modules: [all]
      adapter_dim: 16
