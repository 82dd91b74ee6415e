# @package _global_
# This is the warm start for experiment=tank. It trains the random model that `python examples/tank.py runs/tank` wrote.
defaults:
  - override /hardware: cpu
  - override /optim: muon
  - override /prompt: raw
  - _self_

command: sft
model:
  name: runs/tank/blank
hardware:
  precision: bf16
data:
  path: runs/tank/sft.jsonl
sft:
  batch_size: 16
  holdout: 64
  max_length: 256
optim:
  lr: 3.0e-3
  schedule: linear
  warmup: 0.03
train:
  log_every: 100
eval:
  every: 0
checkpoint:
  every: 0
