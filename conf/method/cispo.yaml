_target_: trainer.methods.CISPO
ratio_cap: 5.0
average: token  # sequence, token, budget or sum
