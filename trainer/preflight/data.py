"""Check that the data, the grader, the reward and any episodes give a run something to learn from."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from rewards import Grader, extract_answer
from rewards.verifiers import MATHS
from trainer.collect.episodes import episode_metrics
from trainer.config import Config, SFTConfig
from trainer.data.columns import ANSWER_COLUMNS, CHAT_COLUMNS, COMPLETION_COLUMNS, SOLUTION_COLUMNS
from trainer.data.golds import stated_answer
from trainer.data.problems import ends_in_reply
from trainer.data.sources import load_table
from trainer.data.verifying import submit
from trainer.learn.update import Learner
from trainer.preflight.probe import mean_gap, tolerance
from trainer.preflight.table import Check, judge
from trainer.types import Group, Problem

T = TypeVar("T")
SOLUTIONS = 500  # This many reference solutions are graded from each set.
ACCEPTED = 0.9  # The grader must accept this share of them. Real sets have a few that disagree with their own gold.
TOO_LONG, CUT_OFF = 0.01, 0.1  # A larger share of skipped prompts, or of cut completions, gives a warning.
SCORED = 8  # This many episodes are scored by the trainer.


def is_supervised(config: Config) -> bool:
    """Infer from the config and the data whether the run is SFT, since `command` now says `preflight`."""
    if config.curriculum.stages:
        return False
    if config.sft != SFTConfig():
        return True
    table = load_table(config.data, "data")
    chats = table.column(CHAT_COLUMNS)
    if config.reward.verifier or config.data.verifier or config.data.answer_column or table.column(ANSWER_COLUMNS):
        return False
    if chats and any(ends_in_reply(row, chats) for row in table.rows):
        return True
    return bool(table.column(COMPLETION_COLUMNS) and not table.column(SOLUTION_COLUMNS))


def spread(items: Sequence[T], count: int) -> list[T]:
    """Pick up to `count` items at even distances, since sets are often ordered by subject."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def check_solutions(name: str, problems: Sequence[Problem], grader: Grader, key: str, few_shot: bool) -> Check:
    """Check that the grader accepts the data's own worked solutions."""
    if problems[0].verifier is None:
        return Check(name, "skip", "nothing counts as correct here, so there is nothing to grade")
    solved = [(problem, text) for problem in spread(problems, SOLUTIONS) if (text := _solution(problem))]
    if not solved:
        return Check(name, "skip", "the data has no worked solutions to grade")
    if problems[0].verifier != MATHS:
        return _check_verifier(name, solved, grader, key)
    # The model need not mark its answers as the solutions do, unless they are its few-shot examples.
    texts = [_boxed(text) if grader.answer == "boxed" and not few_shot else text for _, text in solved]
    verdicts = grader.grade(texts, [problem.gold for problem, _ in solved])
    judged = [
        (problem, verdict)
        for (problem, text), verdict in zip(solved, verdicts, strict=True)
        if verdict.answer is not None or extract_answer(text) is not None
    ]
    if not judged:
        return Check(name, "warn", f"none of {len(solved)} solutions marks a final answer, so the golds are unchecked")
    wrong = [(problem, verdict) for problem, verdict in judged if not verdict.correct]
    accepted = len(judged) - len(wrong)
    detail = f"the grader accepts {accepted} of {len(judged)}"
    if len(judged) < len(solved):
        detail += f" ({len(solved) - len(judged)} more mark no final answer)"
    example = "".join(f"{p.id} has the gold {p.gold!r:.40} and the answer {v.answer!r:.40}" for p, v in wrong[:1])
    remedy = f"{example}; check {key}.answer_column and reward.answer"
    return judge(name, accepted >= ACCEPTED * len(judged), detail, remedy, accepted=accepted, graded=len(judged))


def _check_verifier(name: str, solved: list[tuple[Problem, str]], grader: Grader, key: str) -> Check:
    """A verifier must accept the data's own solutions. One that also accepts empty completions checks nothing."""
    asked = [(submit(grader, text, problem), submit(grader, "", problem)) for problem, text in solved]
    wrong = [problem.id for (problem, _), (own, _) in zip(solved, asked, strict=True) if not own.result().correct]
    accepted, empty = len(solved) - len(wrong), sum(blank.result().correct for _, blank in asked)
    detail = f"{solved[0][0].verifier} accepts {accepted} of {len(solved)}, and {empty} empty completions"
    example = f"it refuses that of {wrong[0]}; " if wrong else ""
    good = accepted >= ACCEPTED * len(solved) and empty < len(solved)
    remedy = f"{example}check the verifier, the columns of {key} and reward.answer"
    return judge(name, good, detail, remedy, accepted=accepted, graded=len(solved))


def _solution(problem: Problem) -> str | None:
    """Find a worked solution. GSM8K keeps its own in `answer`, which is unread if another column is the gold."""
    cells = [cell for name, cell in problem.columns.items() if name.lower() in ANSWER_COLUMNS]
    return problem.solution or next((cell for cell in cells if isinstance(cell, str) and stated_answer(cell)), None)


def _boxed(solution: str) -> str:
    answer = extract_answer(solution)
    return solution if answer is None else f"\\boxed{{{answer}}}"


def check_share(name: str, count: int, total: int, what: str, limit: float, remedy: str) -> Check:
    detail = f"{count} of {total} ({count / total:.1%}) {what}"
    return judge(name, count <= limit * total, detail, remedy, "warn", share=count / total)


def has_signal(group: Group) -> bool:
    return any(completion.advantage and completion.trained_tokens for completion in group.completions)


def check_groups(groups: Sequence[Group], stage: str) -> list[Check]:
    useful = sum(map(has_signal, groups))
    verdicts = [verdict for group in groups for verdict in group.verdicts]
    correct, unanswered = sum(v.correct for v in verdicts), sum(v.answer is None for v in verdicts)
    cut = sum(completion.truncated for group in groups for completion in group.completions)
    verifier = groups[0].problem.verifier
    source = "the gold column" if verifier == MATHS else "the verifier" if verifier else "the columns"
    remedy = (
        f"every group's rewards are equal; check {source}, reward.functions, reward.answer and the prompt"
        if all(group.constant for group in groups)
        else "rewards differ, but the method or rollout.mask_truncated leaves no token an advantage"
    )
    signal = f"{useful} of {len(groups)} groups have signal"
    answers = f"{correct} of {len(verdicts)} completions are correct, and {unanswered} give no answer"
    limits = "max_new_tokens or rollout.max_turns" if groups[0].completions[0].episode else "max_new_tokens"
    doubt = f"check {source} and reward.answer"
    return [
        judge(f"reward signal{stage}", useful > 0, signal, remedy, with_signal=useful, groups=len(groups)),
        judge(f"correct answers{stage}", correct > 0, answers, doubt, "warn", share=correct / len(verdicts))
        if verifier
        else Check(f"correct answers{stage}", "skip", "nothing counts as correct here"),
        check_share(f"completions cut off{stage}", cut, len(verdicts), "reach the limit", CUT_OFF, f"raise {limits}"),
    ]


def check_episodes(groups: Sequence[Group], tools: bool, learner: Learner, stage: str) -> list[Check]:
    """Check that episodes get past their first turn, and that the sampler agrees with the trainer after it."""
    completions = [completion for group in groups for completion in group.completions]
    seen = {name.removeprefix("env/"): value for name, value in episode_metrics(completions).items()}
    detail = (
        "{turns:.2f} turns and {tool_calls:.2f} tool calls an episode; {malformed} malformed calls, {errors} errors "
        "and {timeouts} timeouts"
    ).format(**seen)
    answers = sum(message["role"] != "assistant" for c in completions if c.episode for message in c.episode.messages)
    if tools and not seen["tool_calls"]:
        remedy = "the model calls no tool; ask for it in prompt.system, or warm it up with command=sft"
    elif seen["timeouts"]:
        remedy = "raise rollout.tool_timeout"
    elif seen["malformed"] + seen["errors"] > answers / 2:
        remedy = "most answers are faults; read some with command=evaluate"
    else:
        remedy = ""
    checks = [judge(f"episodes{stage}", not remedy, detail, remedy, "warn", **seen)]

    if later := spread([c for c in completions if c.episode and c.episode.last_turn], SCORED):
        scored, limit = learner.log_probabilities(later), tolerance(learner).logp
        pairs = [
            torch.stack([p, c.sampler_logp])[:, -len(c.last_turn) :]
            for c, p in scored.items()
            if c.sampler_logp is not None
        ]
        gap = mean_gap(*torch.cat(pairs, dim=1))
        detail = f"in a later turn, the sampler is {gap:.1e} a token from the trainer (limit {limit:g})"
        remedy = "try rollout.sampler=builtin or model.fast=false"
        checks.append(judge(f"later turns{stage}", gap <= limit, detail, remedy, gap=gap, limit=limit))
    return checks
