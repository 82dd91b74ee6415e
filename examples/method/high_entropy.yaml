_target_: high_entropy.HighEntropy
share: 0.2
