# @package _global_
# SmolLM2-135M-Instruct is distilled from SmolLM2-360M-Instruct on generated word problems, in a few minutes on a CPU.
defaults:
  - override /model: smollm2-135m
  - override /method: distill
  - override /data: arithmetic
  - override /eval: arithmetic

teacher:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
prompt:
  system: Answer briefly.
rollout:
  prompts: 8
  group_size: 1
  max_new_tokens: 16
train:
  steps: 10
  minibatches: 1
reward:
  answer: last_number
optim:
  lr: 3.0e-5
eval:
  limit: 48
  samples: 1
  max_new_tokens: 16
checkpoint:
  every: 0
