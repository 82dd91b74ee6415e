# @package _global_
# This is the warm start for experiment=calculator. A few chats show SmolLM2-135M-Instruct the form of a tool call.
defaults:
  - override /model: smollm2-135m
  - override /data: calculator
  - override /eval: calculator

command: sft
model:
  chat_template: chatml_tools
prompt:
  system: null
data:
  split: demonstrations
rollout:
  tools: [trainer.envs.calculator]
  max_turns: 2
sft:
  evaluate: true
  holdout: 0
  batch_size: 8
train:
  steps: 9
reward:
  answer: last_number
optim:
  lr: 1.5e-4
  schedule: linear
eval:
  limit: 48
  samples: 1
  max_new_tokens: 72
checkpoint:
  every: 0
