# @package _global_
method:
  _target_: trainer.methods.DAPO
  clip_low: 0.2  # the ratio is clipped to [1 - clip_low, 1 + clip_high]
  clip_high: 0.28
  average: token  # sequence, token, budget or sum
rollout:
  resample: 3  # dynamic sampling: the most extra rounds drawn in place of constant groups
