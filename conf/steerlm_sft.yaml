# SteerLM's conditioned model, on the rows of `nemo-aligner steerlm chat` or `steerlm annotate`.
model:
  global_batch_size: 6
  loss_mean: sequence  # so that short answers, which show where to stop, count as much as long ones
  optim:
    lr: 2.0e-4
  data:
    chat_prompt_tokens:
      system_turn_start: <extra_id_0>
      turn_start: <extra_id_1>
      label_start: <extra_id_2>
