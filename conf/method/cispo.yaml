_target_: trainer.methods.CISPO
ratio_cap: 5.0
average: token  # The choices are sequence, token, budget and sum.
