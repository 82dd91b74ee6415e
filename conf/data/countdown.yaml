# These puzzles have their own verifier. They are generated, so nothing is downloaded. `data.args` sets the rules.
name: countdown
