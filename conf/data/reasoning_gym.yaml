# Name any task of reasoning-gym in `data.task`, and give its arguments in `data.args`. The task brings its own scorer.
name: reasoning_gym
