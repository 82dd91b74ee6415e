"""Tools and a user's environment answer the model between its turns. They deal only in text."""

from trainer.envs.arithmetic import calculator
from trainer.envs.protocol import Environment, Step

__all__ = ["Environment", "Step", "calculator"]
