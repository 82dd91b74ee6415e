# @package _global_
# This contest sets QUATRO (arXiv 2602.04620) against three methods on Qwen2.5-Math-1.5B, with MATH and MATH-500.
# It takes days of GPU time: see docs/contest.md#the-study-on-math, or add command=preflight.
defaults:
  - override /model: qwen2.5-math-1.5b
  - override /hardware: h100
  - override /data: math
  - override /eval: math500

command: contest
contest:
  methods: [quatro, gspo, dppo, grpo]
  challenger: quatro
  updates: [8]  # At one update every ratio is 1, and the methods hardly differ.
  lrs: [3.0e-7, 1.0e-6, 3.0e-6, 1.0e-5, 3.0e-5]
  budget: 3
  seeds: 8
  margin: 1
  holdout: 500
  holdout_samples: 8
train:
  steps: 80
eval:
  samples: 64
