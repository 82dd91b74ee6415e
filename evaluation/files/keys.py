"""Work with the dotted keys of a config, and decide which of them two seeds of one recipe must share."""

from collections.abc import Iterable, Sequence
from enum import Flag, auto
from fnmatch import fnmatchcase
from typing import Any

Settings = dict[str, Any]  # These are values by dotted key.
DEFAULT_OF = "run.comparison.defaults."


def flatten(tree: Any, prefix: str = "", *, deep: bool = False) -> Settings:
    """Turn {"a": {"b": 1}} into {"a.b": 1}.

    `deep` gives every key that an override can name: it enters lists of mappings by index, and keeps empty mappings.
    """
    if deep and isinstance(tree, list) and tree and all(isinstance(item, dict) for item in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict) or (deep and not tree):
        return {prefix.removesuffix("."): tree}
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.", deep=deep))
    return flat


def matches_any(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def recipes(records: Sequence[Settings]) -> list[Settings]:
    """Reduce each flattened config.yaml to the settings that must be equal for runs to be seeds of one recipe.

    A record's `run.comparison` lists the keys that may differ, and the default of each key that is not at its default.
    A run that lacks a key of another run began before that key existed, and so behaved as the key's default says.
    """
    free = {pattern for record in records for pattern in record.get("run.comparison.may_differ", ())}
    compared = {key for key in set().union(*records) if not matches_any(key, free)}
    found = [{key: value for key, value in record.items() if key in compared} for record in records]
    for recipe in filter(None, found):  # A folder of scored samples has no config, and is given none.
        for other in records:
            same_method = other.get("method._target_") == recipe.get("method._target_")
            for key in sorted(compared.intersection(other) - recipe.keys()):
                default = other.get(DEFAULT_OF + key, other[key])
                # A record also gives null for a method's argument whose default it does not know.
                if not key.startswith("method.") or (same_method and (default is not None or other[key] is None)):
                    recipe[key] = default
    return found


# OLD NAMES follow, until their users have moved.
class Ignored(Flag):
    """Who takes no notice when a key differs."""

    RESUME = auto()  # a run goes on from its folder
    ARM = auto()  # runs count as seeds of one recipe in a comparison
    LAUNCH = auto()  # a launch keeps its default name. Adding or removing a key here would rename users' runs


RESUME, ARM, LAUNCH = Ignored.RESUME, Ignored.ARM, Ignored.LAUNCH

IGNORED: dict[str, Ignored] = {
    # How a run is carried out, and not what it learns or measures.
    "output_dir": RESUME | ARM,
    "adapter.merge": RESUME | ARM,
    "checkpoint.*": RESUME | ARM,
    "contest.*": RESUME | ARM,
    "curriculum.stop_after": RESUME | ARM | LAUNCH,
    "eval.every": RESUME | ARM,
    "eval.max_prompt_tokens": RESUME | ARM,
    "eval.sets.*.max_prompt_tokens": RESUME | ARM,
    "hardware.cache_gb": RESUME | ARM | LAUNCH,
    "hardware.compile": RESUME | ARM,
    "hardware.cuda_graphs": RESUME | ARM,
    "hardware.gradient_checkpointing": RESUME | ARM | LAUNCH,
    "hardware.kernels": RESUME | ARM | LAUNCH,
    "hardware.native": RESUME | ARM,
    "hardware.pass_tokens": RESUME | ARM | LAUNCH,
    "hardware.sample_rows": RESUME | ARM | LAUNCH,
    "hardware.strategy": RESUME | ARM | LAUNCH,
    "hub.*": RESUME | ARM,
    "reward.workers": RESUME | ARM,
    "rollout.tool_workers": RESUME | ARM,
    "sweep.*": RESUME | ARM,
    "train.accept_edits": RESUME | ARM | LAUNCH,
    "train.baseline": RESUME | ARM,
    "train.deadline": RESUME | ARM,
    "train.log_every": RESUME | ARM,
    "train.max_nonfinite": RESUME | ARM,
    "train.max_seconds": RESUME | ARM | LAUNCH,
    "train.micro_batch_tokens": RESUME | ARM | LAUNCH,
    "train.stop_after": RESUME | ARM | LAUNCH,
    "wandb.*": RESUME | ARM,
    # A resume compares what these stand for: the content of the files, and the sampler that really ran.
    "run.*": RESUME | ARM,
    "curriculum.stages.*.data.path": RESUME,
    "data.path": RESUME,
    "*.mend_backslashes": RESUME | ARM,
    "reward.former_verifiers": RESUME | ARM,
    "eval.path": RESUME | ARM,
    "eval.sets.*.path": RESUME | ARM,
    "model.chat_template": RESUME,
    "model.name": RESUME,
    "model.revision": RESUME,
    "rollout.sampler": RESUME | ARM,
    "sft.test_path": RESUME,
    "teacher.*": RESUME,
    "train.keep_shared": RESUME | ARM,
    # These may change on the way, but a comparison should show them.
    "diagnose.*": RESUME,
    "hardware": RESUME | LAUNCH,  # the choice of a preset
    "hardware.*": RESUME,
    "model.fast": RESUME,
    "reward.timeout": RESUME,
    "rollout.tool_timeout": RESUME,
    "train.steps": RESUME | LAUNCH,
    # These make another run of the same recipe.
    "command": ARM,
    "eval.label": ARM,
    "eval.sets.*": ARM,
    "format_version": ARM,
    "seed": ARM,
    "sft.evaluate": ARM,
}

# A run from before a key was added behaved as that key's first default. That is taken to be false for a switch, and
# else null; a key with any other belongs here. A test holds this to the config.
LATER_DEFAULTS: dict[str, Any] = {
    "checkpoint.models": "last",
    "data.mend_backslashes": True,  # Nothing compares these two, and a resume takes them from `runs/defaults.py`.
    "eval.mend_backslashes": True,
    "eval.embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "contest.budget": 4.0,
    "contest.control": True,
    "contest.holdout": 128,
    "contest.methods": ["quatro", "gspo", "dppo", "grpo"],
    "contest.metric": "Pass@1",
    "contest.seeds": 5,
    "contest.tuning_seeds": 1,
    "contest.widen": 1,
    "hardware.kernels": "auto",
    "hardware.native": True,
    "rollout.max_turns": 8,
    "rollout.sampler": "auto",
    "rollout.tool_timeout": 30.0,
    "rollout.tool_workers": 64,
    "rollout.tools": [],
    "train.baseline": True,
}


def ignored_by(who: Ignored) -> tuple[str, ...]:
    return tuple(pattern for pattern, flags in IGNORED.items() if who in flags)


def defaults_of(settings: dict[str, Any]) -> dict[str, Any]:
    """What each key means in a record that lacks it. A method's keys are simply not another method's."""
    return {
        key: LATER_DEFAULTS.get(key, False if isinstance(value, bool) else None)
        for key, value in settings.items()
        if key in LATER_DEFAULTS or not key.startswith("method.")
    }
