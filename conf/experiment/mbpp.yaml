# @package _global_
# A model learns to write short Python functions, which unit tests grade in a sandbox. These settings are not tuned.
defaults:
  - override /model: qwen3.5-2b
  - override /data: mbpp
  - override /eval: mbpp

rollout:
  prompts: 32
  max_new_tokens: 512
train:
  steps: 60
reward:
  workers: 8
eval:
  samples: 8
  max_new_tokens: 512
