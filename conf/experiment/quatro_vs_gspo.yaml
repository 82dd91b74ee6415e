# @package _global_
# This contest sets QUATRO against GSPO on MATH, with shorter and smaller runs than experiment=study_math.
# It stops before it has cost $50. Set contest.hourly_price to what your machine costs.
defaults:
  - study_math

contest:
  methods:
    - quatro method.delta=0.001,0.01
    - gspo
  lrs: [3.0e-7, 1.0e-6, 3.0e-6, 1.0e-5]
  budget: 6
  seeds: 10
  max_dollars: 50
  hourly_price: 5
  holdout_samples: 4
rollout:
  prompts: 32
train:
  steps: 36
eval:
  samples: 16
