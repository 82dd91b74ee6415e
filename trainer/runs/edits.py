"""Hash the user's code, and the columns that it reads, for a run's record."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from evaluation.files.json_text import as_json
from rewards.errors import UserError
from rewards.pool import VerifierPool
from rewards.user_code.loading import resolve
from rewards.user_code.reach import Reach
from rewards.verifiers import COUNTDOWN, GYM, MATHS
from trainer.collect.build import selector_class
from trainer.collect.reward_model import reward_model_identity
from trainer.config import Config
from trainer.config.reward import JUDGE, MODEL
from trainer.config.training import SELECTORS
from trainer.methods.build import method_class
from trainer.objects import Objects
from trainer.types import Problem

SECONDS = 100.0  # A worker may take this long to hash a verifier's code and data.


def hash_code(config: Config, objects: Objects, sets: Mapping[str, Sequence[Problem]]) -> dict[str, str]:
    """`sets` has the problems that the run reads, by their section of the config. See `evaluation.files.edits`."""
    trains = config.command == "train"
    rewarded = [key for key, problems in sets.items() if key == "data" or problems[0].verifier is None]
    roots: dict[tuple[str, str], Any] = {}
    if rewarded:
        roots |= {("reward", name): objects.rewards.get(name) or resolve(name) for name in config.reward.functions}
    if trains:
        target = config.method["_target_"]
        roots["method", target] = method_class(config) if objects.method is None else objects.method
        if config.selector.name not in SELECTORS:
            roots["selector", config.selector.name] = objects.selector or selector_class(config)
    for role, names in (("tool", config.rollout.tools), ("environment", filter(None, [config.rollout.env]))):
        roots |= {(role, name): objects.world.get(name) or resolve(name, classes=True) for name in names if sets}

    columns = {key: {name for problem in problems for name in problem.columns} for key, problems in sets.items()}
    every_column = sorted(set().union(*columns.values()))
    others = [*roots.values(), objects.on_step]
    changed = {name for other in others for name in Reach(other).changed}
    found = {entry: Reach(root, changed).summary(every_column) for entry, root in roots.items()}
    verifiers = {problem.verifier for problems in sets.values() for problem in problems} - {MATHS, COUNTDOWN, GYM}
    for name in sorted(filter(None, verifiers)):
        if name in objects.verifiers:
            found["verifier", name] = Reach(objects.verifiers[name], changed).summary(every_column)
        else:
            found["verifier", name] = _ask_worker(name, every_column)

    hashes = {
        f"{role}:{name.partition('#')[0]}:{module}": digest
        for (role, name), (modules, _) in found.items()
        for module, digest in modules.items()
    }
    if rewarded and config.reward.uses(MODEL):
        named = "@".join(filter(None, [config.reward.model, config.reward.revision]))  # A contest may have several.
        hashes[f"reward:rewards.model:{named}"] = reward_model_identity(config.reward)
    for key, problems in sets.items():
        readers = ("environment", "verifier", *["reward"] * (key in rewarded))
        read = {column for (role, _), (_, names) in found.items() if role in readers for column in names}
        read |= config.judge.columns if key in rewarded and config.reward.uses(JUDGE) else set()
        for column in sorted(read & columns[key]):
            hashes[f"column:{key}:{column}"] = _digest([problem.columns.get(column) for problem in problems])
        hashes[f"column:{key}:gold"] = _digest([problem.gold for problem in problems])
    return hashes


def _ask_worker(verifier: str, columns: list[str]) -> tuple[dict[str, str], list[str]]:
    """A verifier is imported only by workers, since it may be slow to load or may hang."""
    with closing(VerifierPool(1, SECONDS, verifier)) as pool:
        reply = pool.summarise(columns).result()
    if not isinstance(reply, list):
        raise UserError(f"the code of the verifier {verifier} could not be read: {reply or 'it took too long'}")
    return reply[0], reply[1]


def _digest(cells: list[Any]) -> str:
    return hashlib.sha256(json.dumps(as_json(cells), sort_keys=True).encode()).hexdigest()[:12]
