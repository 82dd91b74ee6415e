# @package _global_
# This is supervised tuning of Qwen3.5-2B on HuggingFaceH4/no_robots (Rajani et al., CC BY-NC 4.0).
defaults:
  - override /model: qwen3.5-2b
  - override /adapter: lora
  - override /data: no_robots

command: sft
adapter:
  rank: 32
sft:
  split_seed: 1234
  holdout: 500
  batch_size: 32
  max_length: 2048
  test_split: test

when:
  optim=adamw:
    optim.lr: 1.0e-4
    optim.betas: [0.9, 0.95]
    optim.eps: 1.0e-8
  optim=dimuon:
    optim.lr: 3.0e-3 # Dimuon's best rate is reported to be about 30 times AdamW's.
