# @package _global_
# SmolLM2-135M-Instruct learns by RL to use a calculator, in minutes on a CPU.
# It starts from the model/ of a run of experiment=calculator_sft, since the model calls no tool until then.
defaults:
  - override /model: smollm2-135m
  - override /data: calculator
  - override /eval: calculator

model:
  chat_template: chatml_tools
prompt:
  system: null
rollout:
  tools: [trainer.envs.calculator]
  max_turns: 2
  prompts: 4
  group_size: 4
  max_new_tokens: 72
train:
  steps: 5
  minibatches: 1
reward:
  answer: last_number
optim:
  lr: 1.0e-5
eval:
  limit: 48
  samples: 1
  max_new_tokens: 72
checkpoint:
  every: 0

when:
  model=smollm2-135m:
    model.name: runs/calculator-sft/model
