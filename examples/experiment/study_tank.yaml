# @package _global_
# This contest tests the claims of the QUATRO paper (arXiv 2602.04620) on long chains of thought, on a CPU.
# Its commands and results are in docs/results.md#does-quatro-win.
defaults:
  - tank
  - _self_

command: contest
contest:
  methods:
    - quatro method.delta=0.01,0.1
    - gspo
    - grpo
  challenger: quatro
  updates: [1, 8]
  lrs: [5.0e-5, 1.0e-4, 2.0e-4]
  budget: 4.5
  holdout: 128
  holdout_samples: 6
  margin: 3
  seeds: 6
