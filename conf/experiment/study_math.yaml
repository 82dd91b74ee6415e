# @package _global_
# This contest tests the claims of the QUATRO paper (arXiv 2602.04620) on Qwen2.5-Math-1.5B, with MATH and MATH-500.
# It takes days of GPU time: see docs/results.md#the-cost-of-the-study-on-math, or add command=preflight.
defaults:
  - override /model: qwen2.5-math-1.5b
  - override /hardware: h100
  - override /data: math
  - override /eval: math500

command: contest
contest:
  methods: [quatro, gspo, dppo, grpo]
  updates: [1, 8]
  lrs: [3.0e-7, 1.0e-6, 3.0e-6, 1.0e-5, 3.0e-5]
  stress: 10
  seeds: 8
  holdout: 500
  holdout_samples: 8
train:
  steps: 100
eval:
  samples: 64
