# @package _global_
# This contest of four methods on Countdown is small enough for two CPU cores.
# It starts from the model/ of a run of experiment=countdown_sft.
defaults:
  - countdown
  - override /adapter: lora

command: contest
contest:
  methods:
    - quatro method.delta=0.001,0.05  # The first bound is the default, and the second suits runs this short.
    - gspo
    - dppo
    - grpo
  updates: [1, 8]
  lrs: [1.0e-4, 3.0e-4, 1.0e-3, 3.0e-3]
  tuning_seeds: 2
  budget: 14
  stress: 2  # On validation, three times the best rate already wrecks most arms.
  seeds: 8
  holdout: 64
  holdout_samples: 4
train:
  steps: 4
