_target_: trainer.methods.ImportanceSampling
average: token  # sequence, token, budget or sum
