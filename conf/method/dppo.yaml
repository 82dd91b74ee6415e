_target_: trainer.methods.DPPO
divergence: binary_tv  # The choices are binary_tv, binary_kl, topk_tv and topk_kl.
delta: null  # Null means 0.15 for TV and 0.05 for KL.
ratio_cap: 10.0
support_size: null  # The topk divergences use this many ids. Null means 20.
average: token  # The choices are sequence, token, budget and sum.
