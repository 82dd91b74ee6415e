_target_: trainer.methods.DPPO
divergence: binary_tv  # binary_tv, binary_kl, topk_tv or topk_kl
delta: null  # null: 0.15 for TV, 0.05 for KL
ratio_cap: 10.0
support_size: null  # for the topk divergences; null: 20
average: token  # sequence, token, budget or sum
