_target_: pass_at_k_training.PassAtK
k: 4
