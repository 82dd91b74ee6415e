# @package _global_
# An experiment of your own: tether --config-dir examples experiment=show_working
# It is the quickstart with the method and the reward of this folder.
defaults:
  - quickstart
  - override /method: rloo
  - _self_

reward:
  functions: [rewards.correctness, my_rewards.shows_working]
  weights: [1.0, 0.2]

# Values for one choice alone, so that method=gspo still works.
when:
  method=rloo:
    method.ratio_cap: 3.0
