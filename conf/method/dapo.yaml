# @package _global_
method:
  _target_: trainer.methods.DAPO
  clip_low: 0.2  # The ratio is clipped to [1 - clip_low, 1 + clip_high].
  clip_high: 0.28
  average: token  # The choices are sequence, token, budget and sum.
rollout:
  resample: 3  # Dynamic sampling draws at most this many extra rounds in place of constant groups.
