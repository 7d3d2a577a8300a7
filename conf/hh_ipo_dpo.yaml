# IPO on the same pairs, with log-ratios per token as in TRL.
defaults: [hh_dpo]

model:
  optim:
    lr: 3.0e-5
  dpo:
    preference_loss: ipo
    preference_average_log_probs: true
    ref_policy_kl_penalty: 0.5
