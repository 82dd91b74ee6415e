# @package _global_
# SmolLM2-135M-Instruct learns to find two of eight digits that make a target, in a minute on one CPU core.
# It starts from the model/ of a run of experiment=countdown_sft, which teaches the form of these puzzles.
defaults:
  - override /model: smollm2-135m
  - override /data: countdown
  - override /eval: countdown
  - override /prompt: raw

data:
  args: {numbers: 8, largest: 9, operators: +, use_all: false, most_used: 2, min_solutions: 3, terse: true}
  size: 400
rollout:
  prompts: 8
  group_size: 8
  max_new_tokens: 6
train:
  steps: 6
  minibatches: 1
reward:
  workers: 1
optim:
  lr: 2.0e-5
eval:
  size: 64
  samples: 8
  max_new_tokens: 6
  temperature: 1.0
  top_p: 1.0
checkpoint:
  every: 0

when:
  model=smollm2-135m:
    model.name: runs/warm/model
  method=quatro:
    method.delta: 0.05
