"""An example of an environment of your own. Train in it with `rollout.env=examples.guessing.Guess`."""

import random
import re

from trainer.envs import Step


class Guess:
    def __init__(self, highest: int = 20) -> None:
        self.highest = highest

    def reset(self, seed: int) -> str:
        """Choose the number to guess. All the episodes of a group get the same seed, and so the same number."""
        self.number = random.Random(seed).randint(1, self.highest)
        return f"\nGuess my number, from 1 to {self.highest}."

    def step(self, reply: str) -> Step:
        guesses = re.findall(r"[0-9]{1,3}", reply)
        if not guesses:
            return Step("Give a number.", reward=-0.1)
        if int(guesses[-1]) == self.number:
            return Step(reward=1.0)
        return Step("Higher." if int(guesses[-1]) < self.number else "Lower.")
