_target_: trainer.methods.GRPO
clip_low: 0.2  # the ratio is clipped to [1 - clip_low, 1 + clip_high]
clip_high: 0.2
average: sequence  # sequence, token, budget or sum
