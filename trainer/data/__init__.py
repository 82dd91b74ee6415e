"""This package loads problems for RL and evaluation, and examples for supervised tuning."""

from trainer.data.examples import Example, encode_example, load_examples
from trainer.data.problems import load_problems

__all__ = ["Example", "encode_example", "load_examples", "load_problems"]
