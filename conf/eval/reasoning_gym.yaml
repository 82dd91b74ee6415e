# These problems are held out.
# Beside data=reasoning_gym they follow `data.task` and `data.args`, unless `eval` has its own.
name: reasoning_gym
