_target_: trainer.methods.DrGRPO
clip_low: 0.2  # the ratio is clipped to [1 - clip_low, 1 + clip_high]
clip_high: 0.2
average: budget  # sequence, token, budget or sum
