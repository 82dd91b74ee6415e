"""Tell a user who sets a key that the run will not read. A test holds the keys' rules to what runs really read."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace

from trainer.config.commands import SFTConfig
from trainer.config.root import Config
from trainer.config.table import KEYS

log = logging.getLogger(__name__)

INHERITED = ("eval.top_p", "eval.threshold", "eval.embedder")  # A further set may read these if the first does not.


def why_unread(config: Config, key: str) -> str | None:
    """Say why a dotted key changes nothing under this config, or give None if it is read."""
    if config.command == "contest" or (config.command == "preflight" and key.startswith("contest.")):
        return _why_unread_in_contest(config, key)
    if config.command == "preflight":  # It reads what the run would, and only the data may show which run that is.
        known = ["train"] if config.curriculum.stages else ["sft"] if config.sft != SFTConfig() else ["train", "sft"]
        return _why_unread_in_all((replace(config, command=command) for command in known), key)
    if key.startswith("eval.sets.") and key.count(".") > 2 and not why_unread(config, "eval.sets"):
        _, _, label, name = key.split(".", 3)
        return why_unread(replace(config, eval=config.eval.every_set().get(label, config.eval)), f"eval.{name}")
    if key in INHERITED and (sets := config.eval.sets):
        name = key.removeprefix("eval.")
        heirs = [one for label, one in config.eval.every_set().items() if name not in sets.get(label, ())]
        return _why_unread_in_all((replace(config, eval=replace(one, sets={})) for one in heirs), key)

    key = ".".join(key.split(".")[:2])  # The entries of a mapping or a list are read together.
    rules = [rule for name in (key.partition(".")[0], key) if name in KEYS for rule in KEYS[name].unread]
    return next(filter(None, (rule(config, key) for rule in rules)), None)


def warn_of_unread(jobs: Sequence[tuple[Config, Mapping[str, str]]], is_sweep: bool = False) -> None:
    """Give one warning for each reason. With each config come the keys that the user set, each as it was written."""
    counts: Counter[tuple[str, str]] = Counter()
    for config, given in jobs:
        for key, written in given.items():
            alone = key.startswith("sweep.") and not is_sweep
            reason = "there is no sweep; add -m" if alone else why_unread(config, key)
            if reason and not _is_off(config, key):
                counts[written, reason] += 1
    names = defaultdict(list)
    for (written, reason), count in counts.items():
        names[reason, count].append(written)
    for (reason, count), keys in names.items():
        share = f" in {count} of {len(jobs)} jobs" if count < len(jobs) else ""
        log.warning("%s %s no effect%s: %s", ", ".join(keys), "has" if len(keys) == 1 else "have", share, reason)


def _why_unread_in_all(configs: Iterable[Config], key: str) -> str | None:
    reasons = [why_unread(config, key) for config in configs]
    return reasons[0] if all(reasons) else None


def _why_unread_in_contest(config: Config, key: str) -> str | None:
    if key in (replaced := config.contest.replaced_keys()):
        return replaced[key]
    # An arm may choose any method, or add what makes a key count, such as an adapter.
    read = {"contest", "method", "teacher", *re.findall(r"\s(\w+)[.=]", "|".join(config.contest.methods))}
    return None if key.partition(".")[0] in read else why_unread(replace(config, command="train"), key)


def _is_off(config: Config, key: str) -> bool:
    """Tell whether the key only turns off what is off by default, as `eval=none` and `kl.beta=0` do."""
    section, _, name = key.partition(".")
    if section == "method":
        return False
    values = getattr(config, section)
    value, default = (asdict(one).get(name, key) for one in (values, type(values)()))
    return value == default and (not value or value == "none")
