"""Play the games of GEM (github.com/axon-rl/gem) as environments."""

import inspect
import pkgutil
import random
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from rewards.errors import UserError
from trainer.config.text import suggest
from trainer.envs.protocol import Step

INSTALL = "install the extra `gem`, and then run: pip install --no-deps --ignore-requires-python gem-llm==0.1.0"
_one_at_a_time = threading.Lock()


class Gem:
    """`id` names a game, and `settings` replace those with which GEM registered it."""

    def __init__(self, id: str, **settings: Any) -> None:
        try:
            import gem.envs.registration
        except ImportError as error:
            raise UserError(f"GEM did not load ({error}); {INSTALL}") from None
        _check(gem.envs.registration.ENV_REGISTRY, id, settings)
        self.states: tuple[Any, Any] = random.Random(0).getstate(), np.random.RandomState(0).get_state()
        self.game = self._call(lambda: gem.make(id, **settings))

    def reset(self, seed: int) -> str:
        return _shown(*self._call(lambda: self.game.reset(seed=int(seed))))

    def step(self, reply: str) -> Step:
        observation, reward, terminated, truncated, info = self._call(lambda: self.game.step(reply))
        return Step(None if terminated or truncated else _shown(observation, info), float(reward))

    def _call(self, call: Callable[[], Any]) -> Any:
        """GEM draws from the global generators, so each episode puts its own states in place for each of its calls."""
        with _one_at_a_time:
            others = _swap(self.states)
            try:
                return call()
            finally:
                self.states = _swap(others)


def _swap(states: tuple[Any, Any]) -> tuple[Any, Any]:
    before = random.getstate(), np.random.get_state()
    random.setstate(states[0])
    np.random.set_state(states[1])
    return before


def _shown(observation: str, info: dict[str, Any]) -> str:
    """A game puts its board and its request for a move in `info`."""
    return "\n".join(filter(None, [info.get("prefix"), observation, info.get("suffix")]))


def _check(registry: dict[str, Any], id: str, settings: dict[str, Any]) -> None:
    if id not in registry:
        games = [name for name in registry if name.startswith("game:")]
        raise UserError(f"GEM has no environment {id}; its games are {', '.join(games)}")
    entry = registry[id].entry_point
    if isinstance(entry, str) and entry.startswith("gem.") and not entry.startswith("gem.envs.game_env."):
        raise UserError(
            f"{id} is not one of GEM's games. Its other families load a data set for each episode, or may run the "
            "model's text as code; use data=, data=reasoning_gym or experiment=mbpp for such tasks"
        )
    # GEM's constructors ignore the settings that they do not know.
    parameters = inspect.signature(pkgutil.resolve_name(entry) if isinstance(entry, str) else entry).parameters
    known = {name for name, one in parameters.items() if one.kind is not one.VAR_KEYWORD} | set(registry[id].kwargs)
    for name in sorted(settings.keys() - known):
        raise UserError(f"{id} has no setting {name}{suggest(name, known) or '; it has ' + ', '.join(sorted(known))}")
