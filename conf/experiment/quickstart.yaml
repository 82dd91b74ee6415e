# @package _global_
# SmolLM2-135M-Instruct learns generated word problems, in a few minutes on a CPU.
defaults:
  - override /model: smollm2-135m
  - override /hardware: auto
  - override /data: arithmetic
  - override /eval: arithmetic

prompt:
  system: Answer briefly.
rollout:
  prompts: 8
  group_size: 8
  max_new_tokens: 20
train:
  steps: 36
  minibatches: 2
reward:
  answer: last_number
optim:
  lr: 1.0e-5 # A higher rate is erratic in fp32, where even the smallest update reaches the forward pass.
eval:
  limit: 64
  samples: 4
  max_new_tokens: 20
checkpoint:
  every: 0

when:
  method=quatro:
    method.delta: 0.05
