"""Build the parts that sample, grade and evaluate."""

import logging
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from evaluation.metrics.clusters import Embedder
from rewards import Grader, RewardMix
from rewards.errors import UserError
from rewards.user_code.blame import blame
from rewards.user_code.loading import resolve
from trainer.collect.episodes import Episodes, Limits
from trainer.collect.evaluator import EvalSet, Evaluator
from trainer.collect.groups import GroupSampler, Reader
from trainer.collect.judge import Judge
from trainer.collect.reward_model import RewardModel, reward_model_identity
from trainer.collect.rewarder import Rewarder
from trainer.collect.selecting import Selection
from trainer.config import Config, why_unread
from trainer.config.reward import JUDGE, MODEL
from trainer.config.training import SELECTORS
from trainer.data import load_problems
from trainer.data.generated import like_training
from trainer.data.prompts import Prompter
from trainer.data.tasks import encode_tasks
from trainer.data.turns import TurnWriter
from trainer.data.verifying import check_reward_columns, check_rewards, submit
from trainer.envs.calls import choose_syntax
from trainer.envs.session import World
from trainer.model import ModelInfo
from trainer.runtime import Runtime
from trainer.sampler import Sampler
from trainer.system.user_code import load_in_time
from trainer.types import Problem

log = logging.getLogger(__name__)

JUDGED_BY = ("model", "prompt", "scale", "temperature", "extra")  # These keys of `judge` decide its scores.


def build_episodes(config: Config, info: ModelInfo, world: World) -> Episodes:
    writer = TurnWriter(Prompter(config.prompt, info.tokenizer, tools=info.tools))
    writer.check("tool" if world.tools else "user")
    syntax = choose_syntax(writer) if world.tools else None
    of_stages = (stage.max_prompt_tokens or 0 for stage in config.curriculum.stages)
    longest = max(config.prompt.max_tokens, config.eval.prompt_limit(config.prompt), *of_stages)
    limits = Limits(config.rollout.max_turns, config.rollout.tool_workers, longest, info.max_positions)
    rewarded = config.command in ("sft", "evaluate") or "rewards.environment" in config.reward.functions
    return Episodes(world, writer, syntax, limits, rewarded)


def build_grader(runtime: Runtime) -> Grader:
    reward = runtime.config.reward
    return Grader(reward.answer, reward.workers, reward.timeout, runtime.objects.verifiers)


def try_verifiers(runtime: Runtime, problems: Sequence[Problem]) -> None:
    """Grade an empty completion of each problem, so that a wrong path or column shows before any weights load."""
    with build_grader(runtime) as grader:
        for problem in problems:
            load_in_time(runtime.config, submit(grader, "", problem).result)


def build_rewarder(runtime: Runtime) -> Rewarder:
    config, reward = runtime.config, runtime.config.reward
    measured: dict[str, Any] = {"args": reward.args} if reward.args else {}
    scorers = runtime.scorers  # Training and every evaluation set share one judge and one reward model.
    for name in reward.functions:
        if name in JUDGE:
            scorers[name] = scorers.get(name) or Judge(config.judge, runtime.ranks.size)
            measured["judge"] = {key: getattr(config.judge, key) for key in JUDGED_BY}
        elif name in MODEL:
            scorers[name] = scorers.get(name) or RewardModel(config, runtime.ranks.device)
            measured["model"] = reward_model_identity(reward)
    given = {**runtime.objects.rewards, **scorers}
    mix = partial(RewardMix, reward.functions, reward.weights, reward.clamp, given, reward.args)
    return Rewarder(load_in_time(config, mix), reward, config.rollout.stop, runtime.user_code, measured)


def build_selection(runtime: Runtime, problems: Sequence[Problem]) -> Selection:
    """Build the prompt selector. If it has a `check`, that sees all the training problems before any weights load."""
    config, selector = runtime.config, runtime.objects.selector
    with blame(f"selector.name={config.selector.name} did not load with selector.args={config.selector.args}"):
        if selector is None:
            selector = load_in_time(config, lambda: selector_class(config)(**config.selector.args))
        if not hasattr(selector, "select"):
            raise UserError(f"selector.name={config.selector.name} lacks select(); see trainer.selection.Selector")
        if hasattr(selector, "check"):
            selector.check(problems)
    return Selection(selector, config.seed, runtime.user_code)


def selector_class(config: Config) -> Callable[..., Any]:
    return resolve(SELECTORS.get(config.selector.name, config.selector.name), "selector.name", classes=True)


def build_group_sampler(
    runtime: Runtime, sampler: Sampler, prompter: Prompter, interrupted: Callable[[], bool] = lambda: False
) -> GroupSampler:
    reader = Reader(runtime.model.info, runtime.config.rollout.stop + prompter.stop_strings)
    if runtime.episodes:
        runtime.resources.callback(runtime.episodes.close)
    grader = runtime.resources.enter_context(build_grader(runtime))
    return GroupSampler(sampler, grader, reader, runtime.ranks, runtime.episodes, interrupted)


def build_evaluator(runtime: Runtime, prompter: Prompter) -> Evaluator:
    """Load and encode the problems of every evaluation set."""
    config, objects, sets = runtime.config, runtime.objects, []
    embedder = cache(partial(Embedder, device=str(runtime.ranks.device)))
    for label, settings in config.eval.every_set().items():
        key = f"eval.sets.{label}" if label in config.eval.sets else "eval"
        records = objects.eval_data if key == "eval" else objects.eval_sets.get(label)
        problems = load_problems(like_training(settings, config.data), key, records, config.reward)
        check_rewards(problems[0], config.reward, key)
        try_verifiers(runtime, problems[:1])
        longest = sys.maxsize if config.endpoint.url else settings.prompt_limit(config.prompt)  # A server has its own.
        tasks = encode_tasks(problems, prompter, runtime.model.info, longest, settings.max_new_tokens, key)
        sets.append(one := EvalSet(label, key, settings, tasks))
        if problems[0].verifier is None:
            check_reward_columns(problems, config, key)
            one.rewarder = build_rewarder(runtime)
        elif settings.similarity == "embedding":
            one.embedder = embedder(settings.embedder)
    evaluator = Evaluator(sets, config, runtime.ranks, has_episodes=runtime.episodes is not None)
    if config.command in ("evaluate", "sft") and not evaluator.rewarded and not why_unread(config, "reward.functions"):
        log.warning("reward.functions has no effect: the eval set has answers; eval.verifier=none measures rewards")
    return evaluator
