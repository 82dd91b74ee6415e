# @package _global_
# SmolLM2-135M-Instruct plays one of GEM's games on a CPU. docs/environments.md says how to install GEM.
defaults:
  - override /model: smollm2-135m
  - override /data: seeds
  - override /eval: seeds

rollout:
  env: trainer.envs.gem.Gem
  env_args:
    id: game:GuessTheNumber-v0-easy
  prompts: 4
  max_new_tokens: 256
reward:
  # A turn that is cut off never reaches the game, and so escapes the game's penalty for an invalid move.
  functions: [rewards.environment, rewards.overlong]
train:
  steps: 10
  minibatches: 1
optim:
  lr: 1.0e-5
eval:
  size: 16
  samples: 4
  max_new_tokens: 256
