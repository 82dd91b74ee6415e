"""Build the parts that sample, grade and evaluate."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial

from evaluation.metrics.clusters import Embedder
from rewards import Grader, RewardMix
from trainer.collect.episodes import Episodes, Limits
from trainer.collect.evaluator import EvalSet, Evaluator
from trainer.collect.groups import GroupSampler, Reader
from trainer.collect.rewarder import Rewarder
from trainer.config import Config, why_unread
from trainer.data import load_problems
from trainer.data.generated import like_training
from trainer.data.prompts import Prompter
from trainer.data.tasks import encode_tasks
from trainer.data.turns import TurnWriter
from trainer.data.verifying import check_rewards, submit
from trainer.envs.calls import choose_syntax
from trainer.envs.session import World
from trainer.model import ModelInfo
from trainer.runtime import Runtime
from trainer.sampler import Sampler
from trainer.system.user_code import load_in_time
from trainer.types import Problem

log = logging.getLogger(__name__)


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
    mix = partial(RewardMix, reward.functions, reward.weights, reward.clamp, runtime.objects.rewards)
    return Rewarder(load_in_time(config, mix), reward, config.rollout.stop, runtime.user_code)


def build_group_sampler(
    runtime: Runtime, sampler: Sampler, prompter: Prompter, interrupted: Callable[[], bool] = lambda: False
) -> GroupSampler:
    reader = Reader(runtime.model.info, runtime.config.rollout.stop + prompter.stop_strings)
    grader = runtime.resources.enter_context(build_grader(runtime))
    return GroupSampler(sampler, grader, reader, runtime.ranks, runtime.episodes, interrupted)


def build_evaluator(runtime: Runtime, prompter: Prompter) -> Evaluator:
    """Load and encode the problems of every evaluation set."""
    config, objects, sets = runtime.config, runtime.objects, []
    embedder = cache(partial(Embedder, device=str(runtime.model.hardware.device)))
    for label, settings in config.eval.every_set().items():
        key = f"eval.sets.{label}" if label in config.eval.sets else "eval"
        records = objects.eval_data if key == "eval" else objects.eval_sets.get(label)
        problems = load_problems(like_training(settings, config.data), key, records, config.reward)
        check_rewards(problems[0], config.reward, key)
        try_verifiers(runtime, problems[:1])
        longest = settings.prompt_limit(config.prompt)
        tasks = encode_tasks(problems, prompter, runtime.model.info, longest, settings.max_new_tokens, key)
        sets.append(one := EvalSet(label, key, settings, tasks))
        if problems[0].verifier is None:
            one.rewarder = build_rewarder(runtime)
        elif settings.similarity == "embedding":
            one.embedder = embedder(settings.embedder)
    evaluator = Evaluator(sets, config, runtime.ranks, has_episodes=runtime.episodes is not None)
    if config.command in ("evaluate", "sft") and not evaluator.rewarded and not why_unread(config, "reward.functions"):
        log.warning("reward.functions has no effect: the eval set has answers; eval.verifier=none measures rewards")
    return evaluator
