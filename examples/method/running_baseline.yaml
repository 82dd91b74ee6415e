_target_: running_baseline.RunningBaseline
rate: 0.25
first_guess: 0.5
