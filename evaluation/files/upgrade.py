"""Bring a stored record up to date as it is read. No other code knows what earlier releases wrote.

The tables here are history, so a new key needs no entry: its record carries its default (see `keys.recipes`). Add
one only where a run from before the key behaved otherwise than the default says, and make that key `sticky`.
"""

import json
from copy import copy
from datetime import datetime
from pathlib import Path
from typing import Any

from evaluation.files.keys import flatten

Record = dict[str, Any]

# A run whose record lacks one of these switches behaved in the opposite way to today's default.
FORMER_SWITCHES = {
    "train.keep_shared": True,
    "reward.former_verifiers": True,
    "data.mend_backslashes": False,
    "eval.mend_backslashes": False,
}
# The other keys that came after the first release, and before records carried their defaults.
SOURCE_KEYS: Record = {"skip_invalid": False, "unique": False, "verifier": None, "task": None, "args": {}, "size": None}
ADDED_KEYS: dict[str, Record] = {
    "model": {"chat_template": None},
    "hardware": {"kernels": "auto", "pass_tokens": None},
    "data": SOURCE_KEYS,
    "eval": SOURCE_KEYS
    | {"embedder": "sentence-transformers/all-MiniLM-L6-v2", "label": None, "sets": {}, "max_prompt_tokens": None},
    "rollout": {"sampler": "auto", "tools": [], "env": None, "max_turns": 8, "tool_timeout": 30.0, "tool_workers": 64},
    "train": {"stop_after": None, "holdout": None, "baseline": True, "accept_edits": False},
    "reward": {"keep_stop": False, "keep_opening": False, "verifier": None, "shuffle": False},
    "sft": {"evaluate": False},
    "checkpoint": {"models": "last", "best_by": None, "minutes": None},
    "teacher": {"name": None, "revision": None},
}
# These keys could differ between seeds when records did not yet say so.
MAY_DIFFER = """
    run.* format_version command seed output_dir checkpoint.* contest.* hub.* sweep.* wandb.* adapter.merge
    curriculum.stop_after *.mend_backslashes eval.path eval.every eval.label eval.sets.* eval.max_prompt_tokens
    hardware.cache_gb hardware.compile hardware.cuda_graphs hardware.gradient_checkpointing hardware.kernels
    hardware.native hardware.pass_tokens hardware.sample_rows hardware.strategy reward.former_verifiers reward.workers
    rollout.sampler rollout.tool_workers sft.evaluate train.accept_edits train.baseline train.deadline
    train.keep_shared train.log_every train.max_nonfinite train.max_seconds train.micro_batch_tokens train.stop_after
"""
# The quickstart once had the first of these values, and now has the second.
QUICKSTART = {"optim.lr": (2.5e-5, 1e-5), "train.steps": (25, 36)}
# A record names a verifier that was given as an object by its class, and these two classes have moved.
MOVED = {
    "rewards.puzzles.Countdown#": "rewards.tasks.countdown.Countdown#",
    "rewards.gym.ReasoningGym#": "rewards.tasks.gym.ReasoningGym#",
}


def upgrade(record: Record, path: Path) -> Record:
    """Give the record that was read from `path`, with whatever its release did not write."""
    for old, new in MOVED.items():
        if old in repr(record):
            record = json.loads(json.dumps(record, default=str).replace(old, new))
    if path.name == "contest.json":
        # A contest from before the rounds of seeds goes on under the rules that it began with.
        design = {"design": {"contest.adaptive": False} | record["design"]} if "design" in record else {}
        return {"inputs": {}, "hashes": {}, "looks": None, "spent": {}, "out_of_budget": False} | record | design
    if path.name != "config.yaml" or not isinstance(record.get("run"), dict):
        return record

    stored, run = flatten(record), record["run"]
    added = {f"{section}.{name}": value for section, keys in ADDED_KEYS.items() for name, value in keys.items()}
    for key, value in (added | FORMER_SWITCHES).items():
        section, name = key.split(".")
        if isinstance(record.setdefault(section, {}), dict):
            record[section].setdefault(name, copy(value))

    # The first release had one sampler, chose the tokenizer's class by itself, and showed the model the real date.
    run.setdefault("sampler", "builtin")
    run.setdefault("tokenizer", "AutoTokenizer")
    if "prompts" not in run:
        written = datetime.fromtimestamp(path.stat().st_mtime)
        run["prompts"] = {"clock": written.isoformat(timespec="seconds"), "revised": False}
    if "hashes" not in run:  # Its release may have misread a data file, so `train.accept_edits` accepts other content.
        run |= {"hashes": {}, "content_may_differ": True}
    if "comparison" not in run:  # The record does not say which of its values are defaults, so none counts as one.
        run["comparison"] = {"may_differ": MAY_DIFFER.split(), "defaults": dict.fromkeys(flatten(record | {"run": {}}))}
    if "hardware.pass_tokens" not in stored:  # The very same command gave these keys other values with hardware=h100.
        run["unknown_keys"] = ["hardware.sample_rows", "hardware.pass_tokens"]

    # `trainer.runs.defaults` reads the next two, so that the command that began a run or a sweep still goes on with it.
    if stored.get("train.keep_shared", True):  # The run is from before the learning rate followed the adapter.
        run["former_defaults"] = FORMER_SWITCHES | {"optim.lr": 3e-4 if stored.get("optim.name") == "dimuon" else 1e-6}
    if any(stored.get(key) == was for key, (was, _) in QUICKSTART.items()):
        run["changed_preset"] = [[key, was, now] for key, (was, now) in QUICKSTART.items()]
    return record
