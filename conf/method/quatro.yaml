_target_: trainer.methods.Quatro
delta: 0.001  # This bounds KL(policy ‖ old) for each prompt.
min_advantage: -5.0
stabiliser: true  # The stabiliser subtracts the log ratio from the advantage.
ratio: sum  # This takes the sum or the mean of the tokens' log ratios. Only with sum does delta bound the sequence KL.
