# @package _global_
# This experiment is the quickstart with the method and the reward function from the examples folder.
# Run it with: tether --config-dir examples experiment=show_working
defaults:
  - quickstart
  - override /method: rloo
  - _self_

reward:
  functions: [rewards.correctness, my_rewards.shows_working]
  weights: [1.0, 0.2]

# These values apply only with method=rloo, so that you can still override the method, as in method=gspo.
when:
  method=rloo:
    method.ratio_cap: 3.0
