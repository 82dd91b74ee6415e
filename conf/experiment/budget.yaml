# @package _global_
# This is the smallest run on Qwen2.5-Math-1.5B, with 800 training completions in all.
#
# Twenty problems show little. One problem is 5 points of Pass@k, and the 95% interval of a score near 50 is about
# ±22 points, so take this as a check that everything runs. To compare methods, raise eval.limit and sweep seeds.
#
# With one update a step every ratio is 1 and no trust region acts. The methods differ only with train.epochs
# above 1.
defaults:
  - override /model: qwen2.5-math-1.5b
  - override /data: metamathqa
  - override /eval: math500

data:
  limit: 500
rollout:
  prompts: 1
  group_size: 4
  max_new_tokens: 256
  temperature: 0.7
  top_p: 0.9
train:
  steps: 200
  epochs: 1
  minibatches: 1
eval:
  limit: 20
  samples: 256
  max_new_tokens: 256
  temperature: 0.7
  top_p: 0.9

when:
  method=quatro:
    method.delta: 0.001
