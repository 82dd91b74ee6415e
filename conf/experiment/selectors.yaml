# @package _global_
# Sums of mixed difficulty, and few enough that each comes up several times, so that a selector has something to learn.
# Compare the selectors with: tether -m experiment=selectors selector.name=in_order,middling seed=0,1,2,3
defaults:
  - chain_sum

data:
  args: {min_terms: 2, max_terms: 3, min_digits: 1, max_digits: 3}
  size: 64
rollout:
  max_new_tokens: 6
train:
  steps: 24
eval:
  max_new_tokens: 6
  every: 0
