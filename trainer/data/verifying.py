"""Choose the verifier of a set, and ask it whether a completion is correct."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from rewards import Grader, Verdict
from rewards.errors import UserError
from rewards.mix import clash
from rewards.verifiers import CORRECTNESS, COUNTDOWN, MATHS, NONE
from trainer.config import Config, RewardConfig, SourceConfig
from trainer.config.reward import JUDGE, OVERLONG
from trainer.data.columns import SOLUTION_COLUMNS
from trainer.data.generated import OWN_VERIFIERS
from trainer.data.golds import answer_column, are_bare_answers, mostly_state_answers, solution_texts
from trainer.data.sources import Table
from trainer.types import Episode, Problem

log = logging.getLogger(__name__)


def choose_verifier(table: Table, source: SourceConfig, reward: RewardConfig) -> str | None:
    """Return `maths`, a function's name, or None where nothing counts as correct. A set's own verifier wins."""
    first = reward.verifier if reward.former_verifiers else None
    if named := first or source.verifier or OWN_VERIFIERS.get(str(source.name)) or reward.verifier:
        return None if named == NONE else named
    answers = answer_column(table, source.answer_column)
    if answers is None and not _rewards_correctness(reward) and not _solutions_state_golds(table):
        log.info("%s has no answers, so nothing counts as correct there, and only rewards are measured", table.name)
        return None
    if answers and answers.lower() == "target" and not source.answer_column and table.column(["numbers", "nums"]):
        if not reward.former_verifiers:
            message = "%s has numbers and a target, and is graded as Countdown; %s.answer_column=%s makes that the gold"
            log.info(message, table.name, table.key, answers)
            return COUNTDOWN
        log.warning("This run began by taking `%s` for the gold. If %s is Countdown, start anew", answers, table.name)
    return MATHS


def _rewards_correctness(reward: RewardConfig) -> bool:
    """Say whether the rewards need verdicts. An environment's do not, though the default list names correctness."""
    return any(name in reward.functions for name in CORRECTNESS) and "rewards.environment" not in reward.functions


def _solutions_state_golds(table: Table) -> bool:
    if (column := table.column(SOLUTION_COLUMNS)) is None:
        return False
    texts = solution_texts(table, column)
    return are_bare_answers(texts) or mostly_state_answers(texts)


def check_rewards(problem: Problem, reward: RewardConfig, key: str) -> None:
    if problem.verifier is None and _rewards_correctness(reward):
        raise UserError(
            f"{key} has the verifier `none`, so rewards.correctness has nothing to reward; "
            "name your own reward.functions in its place"
        )


def check_reward_columns(problems: Sequence[Problem], config: Config, key: str) -> None:
    """Check the columns of a set that the reward functions will be called on."""
    reward, columns = config.reward, {name for problem in problems for name in problem.columns}
    if fault := clash(reward.args, columns):
        raise UserError(f"{key}: {fault}")
    if reward.uses(OVERLONG) and (hiding := columns & {"truncated", "token_limits"}):
        raise UserError(f"{key} has a column {min(hiding)}, which hides the argument of rewards.overlong; rename it")
    if reward.uses(JUDGE) and (unknown := config.judge.columns - columns - {"gold", "truncated"}):
        known = ", ".join(sorted({*columns, "prompt", "completion", "gold", "truncated"}))
        raise UserError(f"judge.prompt shows {min(unknown)}, which is no column of {key}; choose from {known}")


def verifier_columns(problem: Problem, episode: Episode | None = None) -> dict[str, Any]:
    columns = {"prompt": problem.messages or problem.text, "gold": problem.gold, **problem.columns}
    if episode and episode.opening:  # An environment may have asked the question.
        asked = problem.with_text(episode.opening)
        columns["prompt"] = asked.messages or asked.text
    return columns


def submit(grader: Grader, completion: str, problem: Problem, episode: Episode | None = None) -> Future[Verdict]:
    if problem.verifier == MATHS:
        return grader.submit(completion, problem.gold)
    if problem.verifier is not None:
        return grader.verify(problem.verifier, completion, verifier_columns(problem, episode), f"problem {problem.id}")
    ungraded: Future[Verdict] = Future()
    ungraded.set_result(Verdict(None, False))
    return ungraded
