# @package _global_
# This is the warm start for experiment=countdown. Its puzzles have four numbers, so RL's, which have eight, are unseen.
defaults:
  - override /model: smollm2-135m
  - override /data: countdown
  - override /prompt: raw

command: sft
data:
  args: {numbers: 4, largest: 9, use_all: false, most_used: 2, terse: true}
  size: 1600
sft:
  holdout: 0
  batch_size: 16
optim:
  lr: 2.0e-4
  schedule: cosine
  warmup: 0.1
checkpoint:
  every: 0
