# RPO on the same pairs. They have no rewards of their own, so each chosen answer is taken to be better by 1.
defaults: [hh_dpo]

model:
  optim:
    lr: 3.0e-5
  dpo:
    preference_loss: rpo_bwd_kl
