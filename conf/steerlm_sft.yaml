# SteerLM's conditioned model, on the rows of `nemo-aligner steerlm chat` or `steerlm annotate`.
pretrained_checkpoint:
  restore_from_path: HuggingFaceTB/SmolLM2-135M-Instruct

model:
  global_batch_size: 4
  loss_mean: sequence  # so that short answers, which show where to stop, count as much as long ones
  optim:
    lr: 2.0e-4
  data:
    chat_prompt_tokens:
      system_turn_start: <extra_id_0>
      turn_start: <extra_id_1>
      label_start: <extra_id_2>
