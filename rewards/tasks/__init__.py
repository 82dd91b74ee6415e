"""The verifiers of the built-in tasks, Countdown and reasoning-gym."""
