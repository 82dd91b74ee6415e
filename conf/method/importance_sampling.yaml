_target_: trainer.methods.ImportanceSampling
average: token  # The choices are sequence, token, budget and sum.
