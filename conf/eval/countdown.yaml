# These puzzles are held out. Beside data=countdown they follow `data.args`, unless `eval.args` says otherwise.
name: countdown
