"""Load the tools and the environment that the config names."""

from dataclasses import replace
from functools import partial

from rewards.user_code.loading import resolve
from trainer.config import Config
from trainer.envs.session import World, load_world
from trainer.envs.trial import try_environment
from trainer.objects import Objects
from trainer.system.user_code import load_in_time


def build_world(config: Config, objects: Objects, samples: bool) -> World | None:
    """`samples` is false for supervised tuning without evaluation, which still shows the tools in its prompts."""
    rollout = config.rollout if samples else replace(config.rollout, env=None)
    world = load_in_time(config, partial(load_world, rollout, objects.world))
    if world and world.tools and samples:
        # A tool may move to a worker process only if it shares no state with the user's other functions.
        names = [name for name in config.reward.functions if name not in objects.rewards]
        rewards = [*objects.rewards.values(), *load_in_time(config, lambda: [resolve(name) for name in names])]
        world.tools.start_workers([world.make_env, *rewards, objects.on_step], world.seconds)
    if samples:
        try_environment(config, world)
    return world
