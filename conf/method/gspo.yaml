_target_: trainer.methods.GSPO
clip_low: 0.0003  # The ratio is clipped to [1 - clip_low, 1 + clip_high].
clip_high: 0.0004
average: sequence  # The choices are sequence, token, budget and sum.
