"""Grading of maths answers, verifiers for other tasks, and reward functions in TRL's form."""

from rewards.functions import boxed_format, brevity, correctness, environment, judge, model, overlong
from rewards.grade import Grader, Verdict, is_correct
from rewards.maths.extract import ANSWER_MODES, extract_answer, last_boxed
from rewards.mix import RewardMix
from rewards.tasks.code import unit_tests
from rewards.tasks.countdown import countdown
from rewards.tasks.gym import reasoning_gym

__all__ = [
    "ANSWER_MODES",
    "Grader",
    "RewardMix",
    "Verdict",
    "boxed_format",
    "brevity",
    "correctness",
    "countdown",
    "environment",
    "extract_answer",
    "is_correct",
    "judge",
    "last_boxed",
    "model",
    "overlong",
    "reasoning_gym",
    "unit_tests",
]
