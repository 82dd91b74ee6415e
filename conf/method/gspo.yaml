_target_: trainer.methods.GSPO
clip_low: 0.0003  # the ratio is clipped to [1 - clip_low, 1 + clip_high]
clip_high: 0.0004
average: sequence  # sequence, token, budget or sum
