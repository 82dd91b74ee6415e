# @package _global_
# GRPO with an adaptive KL penalty trains gemma-3n-E2B, one update a step. Three stages share one 500-step cosine.
defaults:
  - override /model: gemma-3n-e2b
  - override /method: grpo
  - override /adapter: lora
  - override /data: math
  - override /curriculum: three_stage

adapter:
  rank: 16
  alpha: 32
  dropout: 0.05 # Dropout acts only in SFT, since in RL it would corrupt the ratios.
hardware:
  gradient_checkpointing: true
prompt:
  max_tokens: 1024
rollout:
  prompts: 8
  group_size: 4
  max_new_tokens: 2048
  temperature: 0.9
  top_p: 0.95
train:
  minibatches: 1
  log_every: 5
optim:
  lr: 5.0e-6
  betas: [0.9, 0.99]
  weight_decay: 0.01
  schedule: cosine
  warmup: 0.1 # The warm-up takes this share of the first stage.
kl:
  beta: 0.04
  target: 0.04
reward:
  clamp: [0.0, 1.0]
checkpoint:
  every: 50
  keep: 10

when:
  curriculum=three_stage: # A step still has 32 completions, in larger groups for the hardest problems.
    curriculum.stages.2.prompts: 4
    curriculum.stages.2.group_size: 8
