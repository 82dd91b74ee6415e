_target_: trainer.methods.ScoreCentering
weighting: none  # none, truncated, masked or ratio
center: true
support_size: 128
average: token  # sequence, token, budget or sum
