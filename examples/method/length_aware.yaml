_target_: length_aware.LengthAware
strength: 0.2
