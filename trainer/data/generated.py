"""Make the rows of the sets that Tether generates.

Countdown and reasoning-gym are drawn at random. A hash of each problem says which split it is in, whatever the seed and
the rules.
"""

import hashlib
import logging
import time
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

from rewards.errors import UserError
from rewards.tasks.gym import draw_entries
from rewards.verifiers import COUNTDOWN, GYM
from trainer.config import SourceConfig
from trainer.config.data import SEED_ROWS
from trainer.data import arithmetic, calculator, countdown

log = logging.getLogger(__name__)

S = TypeVar("S", bound=SourceConfig)
# Each draw gives the text that identifies a problem, and its row. The row is None if the draw broke the rules.
Draws = Generator[tuple[str, dict[str, Any] | None], None, None]

OWN_VERIFIERS = {"countdown": COUNTDOWN, "reasoning_gym": GYM}
SIZES = {"train": 5000, "test": 200}
SPLITS: dict[str, Collection[str]] = {
    "arithmetic": arithmetic.SPLITS,
    "calculator": calculator.SPLITS,
    **dict.fromkeys([*OWN_VERIFIERS, SEED_ROWS], SIZES),
}
SLOW_SECONDS = 30
TEST_SHARE = 10  # One problem in this many is a test problem.
# A set counts as used up after this many draws in a row that give nothing new.
PATIENCE = {"countdown": 5000, "reasoning_gym": 500}


def generate(source: SourceConfig, key: str) -> Iterable[dict[str, Any]]:
    """Make the rows of `source.split`, for a set that is named in `SPLITS`."""
    if source.split not in (splits := SPLITS[str(source.name)]):
        raise UserError(f"{key}.split={source.split}: {source.name} has only {' and '.join(splits)}")
    if source.name == "arithmetic":
        return arithmetic.generate(source.split)
    if source.name == "calculator":
        return calculator.generate(source.split)
    if source.name == SEED_ROWS:  # Training has the even seeds and evaluation the odd ones, whatever their sizes.
        seeds = range(source.split == "test", 2 * (source.size or SIZES[source.split]), 2)
        return ({"id": seed, "seed": seed} for seed in seeds)
    if source.name == "countdown":
        return _distinct(countdown.draw_puzzles(countdown.read_rules(source.args, key)), source, key)
    return _distinct(_draw_from_gym(source.task, source.args, key), source, key)


def _distinct(draws: Draws, source: SourceConfig, key: str) -> Iterator[dict[str, Any]]:
    """Keep the distinct problems of `source.split`. A shorter set is the start of a longer one."""
    size, patience = source.size or SIZES[source.split], PATIENCE[str(source.name)]
    seen: set[str] = set()
    wasted, notice = 0, time.monotonic() + SLOW_SECONDS
    with closing(draws):
        for identity, row in draws:
            if row is not None and identity not in seen and _split_of(identity) == source.split:
                seen.add(identity)
                wasted = 0
                yield row
            elif (wasted := wasted + 1) == patience:
                break
            if len(seen) == size:
                return
            if time.monotonic() > notice:
                log.info("Generated %d of %d problems so far; a smaller %s.size starts sooner", len(seen), size, key)
                notice += SLOW_SECONDS
    if not seen:
        raise UserError(f"{key}: {source.name} makes no {source.split} problem with these settings; widen {key}.args")
    log.warning("%s: these settings gave only %d of the %d %s problems asked for", key, len(seen), size, source.split)


def _split_of(identity: str) -> str:
    digest = hashlib.sha256("".join(identity.casefold().split()).encode(errors="replace")).digest()
    return "train" if int.from_bytes(digest[:8]) % TEST_SHARE else "test"


def like_training(held_out: S, data: SourceConfig) -> S:
    """Give an eval set the training data's task and arguments, if one generator makes both. Its own ones win."""
    if held_out.name not in OWN_VERIFIERS or held_out.name != data.name or held_out.task not in (None, data.task):
        return held_out
    return replace(held_out, task=data.task, args={**data.args, **held_out.args})


def _draw_from_gym(task: str | None, args: dict[str, Any], key: str) -> Draws:
    """Draw the problems of a reasoning-gym task without end."""
    if task is None:
        raise UserError(f"{key}.name=reasoning_gym needs a task; set {key}.task, for instance to chain_sum")
    if "size" in args:
        raise UserError(f"{key}.args.size is not passed on; set {key}.size")
    try:
        with closing(draw_entries(task, args)) as entries:
            for entry in entries:
                solution = None if entry["answer"] is None else f"<answer>{entry['answer']}</answer>"
                yield entry["question"], {**entry, "solution": solution, "task": task, "args": args}
    except UserError as error:
        raise UserError(f"{key}.task={task}, with {key}.args={args}: {error}") from None
