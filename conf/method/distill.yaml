_target_: trainer.methods.Distill  # This method needs teacher.name.
reward_weight: 0.0  # A weight above 0 adds the policy gradient of the reward.
support_size: 16  # The KL is exact over this many of the sampler's likeliest ids, and is estimated beyond them.
average: token  # The choices are sequence, token, budget and sum.
