# @package _global_
# A model of 0.4 million weights learns the tank puzzle by RL, in about a minute on one CPU core.
# It starts from the model/ of a run of experiment=tank_sft.
defaults:
  - override /hardware: cpu
  - override /prompt: raw
  - _self_

model:
  name: runs/tank/warm/model
hardware:
  precision: bf16
data:
  path: runs/tank/train.jsonl
reward:
  verifier: tank.py:solved
  workers: 1
rollout:
  prompts: 16
  group_size: 8
  max_new_tokens: 164
train:
  steps: 24
  minibatches: 1
optim:
  lr: 1.0e-4
eval:
  path: runs/tank/test.jsonl
  limit: 64
  samples: 32
  max_new_tokens: 164
  temperature: 1.0
  top_p: 1.0
  similarity: exact
  every: 0
checkpoint:
  every: 0
