"""Try the environment before any weights load, with the arguments and the seeds that the run will give it."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

from rewards.errors import UserError
from rewards.user_code.blame import blame
from rewards.user_code.secrets import redact
from trainer.config import Config
from trainer.config.data import SEED_ROWS
from trainer.envs.session import Session, World, check_arguments
from trainer.envs.timed import within
from trainer.system.sentinel import Sentinel
from trainer.types import Problem


def try_environment(config: Config, world: World | None) -> None:
    """An environment that gets neither arguments nor seeds is not made here, since nothing about it can be mistyped."""
    # Each use has a set's section of the config, the keys of its source, and its own arguments.
    uses: list[tuple[str, dict[str, Any], dict[str, Any]]] = []
    if config.command in ("train", "diagnose"):
        for own in [stage.data for stage in config.curriculum.stages] or [{}]:
            uses.append(("data", own if "name" in own else vars(config.data) | own, {}))
    if config.evaluates and config.command != "diagnose":
        uses += [("eval", vars(one), one.env_args) for one in config.eval.every_set().values()]
    for section, source, arguments in uses:
        has_seeds = source["name"] == SEED_ROWS and not source.get("path")
        if world and world.make_env:
            check_arguments(world.make_env, {**world.env_args, **arguments}, "eval.env_args")
            _try(world.with_args(arguments), section, has_seeds)
        elif has_seeds:
            raise UserError(f"{section}=seeds has no problems without an environment; name one in rollout.env")


def _try(world: World, section: str, has_seeds: bool) -> None:
    # The run's own sentinel must start later, when there are signals for it to watch.
    session, make_env = Session(replace(world, sentinel=Sentinel(world.seconds)), None), world.make_env
    try:
        if has_seeds:
            seed = int(section == "eval")
            session.reset(Problem(str(seed), "", "", columns={"id": seed, "seed": seed}), seed)
        elif make_env and world.env_args:
            with blame("rollout.env could not be made"):
                session.env = within(world.seconds, partial(make_env, **copy.deepcopy(world.env_args)))
    except UserError as error:
        advice = [f"Its arguments were {redact(str(world.env_args))}"] if world.env_args else []
        advice += [f"It got only a seed; if it needs problems, set {section}= or {section}.path"] * has_seeds
        raise UserError(". ".join([str(error), *advice])) from error
    finally:
        session.close()
