_target_: trainer.methods.PPO
clip_low: 0.2  # The ratio is clipped to [1 - clip_low, 1 + clip_high].
clip_high: 0.2
gamma: 1.0  # This is the discount for each token.
gae_lambda: 1.0  # Below 1, the reward fades before it reaches the first tokens of a long completion.
whiten: true  # Give the advantages of a step a mean of 0 and a variance of 1.
value_weight: 0.1
value_clip: 0.2
learning_rate: 3.0e-3  # This is the value head's rate. The model keeps optim.lr.
