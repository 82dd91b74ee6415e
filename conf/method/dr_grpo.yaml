_target_: trainer.methods.DrGRPO
clip_low: 0.2  # The ratio is clipped to [1 - clip_low, 1 + clip_high].
clip_high: 0.2
average: budget  # The choices are sequence, token, budget and sum.
