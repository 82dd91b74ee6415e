# @package _global_
# This diagnosis makes 16 updates on one frozen batch, and shows which tokens each trust region removes from them.
defaults:
  - override /model: qwen3.5-2b
  - override /method: dppo
  - override /adapter: lora
  - override /data: gsm8k
  - override /eval: gsm8k
  - override /prompt: few_shot

command: diagnose
adapter:
  rank: 32
prompt:
  thinking: false
rollout:
  prompts: 32
  group_size: 8
  temperature: 1.0
  max_new_tokens: 512
train:
  minibatches: 8
  epochs: 2
  max_seconds: 720
optim:
  lr: 2.0e-5
  betas: [0.9, 0.95]
  weight_decay: 0.0
  max_grad_norm: null

when:
  method=dppo:
    method.delta: 0.15
    method.ratio_cap: 10.0
