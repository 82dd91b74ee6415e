_target_: trainer.methods.ScoreCentering
weighting: none  # The choices are none, truncated, masked and ratio.
center: true
support_size: 128
average: token  # The choices are sequence, token, budget and sum.
