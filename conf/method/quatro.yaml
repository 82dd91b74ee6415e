_target_: trainer.methods.Quatro
delta: 0.001  # the bound on KL(policy ‖ old) for each prompt
min_advantage: -5.0
stabiliser: true  # subtract the log ratio from the advantage
ratio: sum  # sum or mean of the token log ratios; delta bounds the sequence KL only with sum
