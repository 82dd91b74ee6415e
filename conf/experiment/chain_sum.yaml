# @package _global_
# SmolLM2-135M-Instruct learns reasoning-gym's chain_sum in a few minutes on a CPU. It needs the extra `reasoning-gym`.
defaults:
  - override /model: smollm2-135m
  - override /hardware: auto
  - override /data: reasoning_gym
  - override /eval: reasoning_gym
  - override /prompt: raw

data:
  task: chain_sum
  args: {min_terms: 2, max_terms: 2, min_digits: 2, max_digits: 2}
  size: 1000
rollout:
  prompts: 8
  group_size: 8
  max_new_tokens: 5
train:
  steps: 12
  minibatches: 1
reward:
  answer: last_number
optim:
  lr: 1.0e-5
eval:
  size: 100
  samples: 4
  max_new_tokens: 5
checkpoint:
  every: 0

when:
  method=quatro:
    method.delta: 0.05
