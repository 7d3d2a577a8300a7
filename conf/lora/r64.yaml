# @package model.peft
peft_scheme: lora
lora_tuning:
  adapter_dim: 64
