"""Group runs that differ only by seed into arms, name the arms, and refuse runs that cannot be compared."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import PurePath
from typing import Any

from evaluation.files.keys import flatten, recipes
from evaluation.files.runs import Evaluation, Item, Run, edited, show, split_edit
from rewards.errors import UserError
from rewards.user_code.loading import short_name

# The values of these keys name an arm without the key beside them. They are tried first, in this order.
SELF_EXPLAINING = ("method", "model.name", "optim.name", "adapter.name", "hardware.precision", "data.name", "data.path")


@dataclass
class Arm:
    """Runs with the same settings and different seeds."""

    settings: dict[str, str]
    runs: list[Run]
    name: str = ""

    @property
    def after(self) -> list[Evaluation]:
        return [run.after for run in self.runs if run.after]

    @property
    def before(self) -> list[Evaluation]:
        return [run.before for run in self.runs if run.before]

    def tally(self, item: Item) -> list[int]:
        """Count a problem's correct samples and all its samples, over the arm's seeds."""
        return [sum(one.items[item][count] for one in self.after) for count in ("correct", "samples")]


def group_seeds(runs: Sequence[Run]) -> list[Arm]:
    """Group the runs into arms, in the order given. An unfinished run, or a repeat of a seed, goes in another arm."""
    arms: list[Arm] = []
    found = [{key: show(value) for key, value in recipe.items()} for recipe in recipes([_flat(run) for run in runs])]
    for run, recipe in zip(runs, found, strict=True):
        settings = recipe | _versions(run, [one for one, other in zip(runs, found, strict=True) if other == recipe])
        for arm in arms:
            same = arm.settings == settings and arm.runs[0].finished == run.finished
            if same and run.config and all(other.config["seed"] != run.config["seed"] for other in arm.runs):
                arm.runs.append(run)
                break
        else:
            arms.append(Arm(settings, [run]))
    _name(arms)
    return arms


def _versions(run: Run, alike: Sequence[Run]) -> dict[str, str]:
    """Find the code and the training columns in which runs of equal settings differ, and give them as settings too."""
    facts = [one.config.get("run", {}) for one in (run, *alike)]
    hashes = [one.get("hashes", {}) for one in facts]
    versions = {}
    for key in sorted({key for first in hashes for second in hashes for key in edited(first, second)}):
        role, name, part = split_edit(key)
        if role != "column" or name == "data":  # `check_comparable` sees to the evaluation's problems.
            label = f"column {part}" if role == "column" else f"{role} {short_name(name)} in {part}"
            versions[label.replace(".", "/")] = hashes[0].get(key, "unknown")
    if len({one.get("eval_problems_trained_on", 0) for one in facts}) > 1:
        versions["evaluation problems trained on"] = str(facts[0].get("eval_problems_trained_on", 0))
    if any(one.get("edits") for one in facts):
        versions["edited after step"] = ", ".join(str(edit["step"]) for edit in facts[0].get("edits", ())) or "none"
    return versions


def differing(arms: Sequence[Arm]) -> list[str]:
    """List the keys on which some arms disagree. A key that an arm lacks, such as another method's δ, is no dispute."""
    keys = dict.fromkeys([*SELF_EXPLAINING, *(key for arm in arms for key in arm.settings)])
    return [key for key in keys if len({arm.settings[key] for arm in arms if key in arm.settings}) > 1]


def check_comparable(evaluations: Sequence[Evaluation]) -> None:
    """Refuse evaluations whose difference could come from the measurement instead of the model."""
    for first, second in combinations(evaluations, 2):  # Some may not record their sampling, so every pair is checked.
        if problem := _mismatch(first, second):
            raise UserError(f"{first.folder} and {second.folder} {problem}")


def _mismatch(first: Evaluation, second: Evaluation) -> str | None:
    for label in first.parts.keys() & second.parts.keys():
        if problem := _mismatch(first.parts[label], second.parts[label]):
            return problem
    if first.is_nll != second.is_nll:
        return "cannot be compared: one has an SFT run's NLL and the other Pass@k; score both with command=evaluate"
    if first.is_reward != second.is_reward:
        return "cannot be compared: one has a mean reward and the other Pass@k; evaluate both with one reward.verifier"
    ours, theirs = first.summary["measured"], second.summary["measured"]
    if first.is_nll:
        if ours["examples_sha256"] != theirs["examples_sha256"] or first.items.keys() != second.items.keys():
            return "held out different examples; use the same data, data.limit, sft.holdout and sft.split_seed"
        if any(row["tokens"] != second.items[key]["tokens"] for key, row in first.items.items()):
            return "scored different tokens of the same examples; use the same tokenizer, prompt and sft.max_length"
        return None
    if first.items.keys() != second.items.keys():
        odd = min(first.items.keys() ^ second.items.keys())
        owner = first if odd in first.items else second
        return (
            f"were scored on different problems ({len(first.items)} and {len(second.items)}, "
            f"{len(first.items.keys() & second.items.keys())} with the same text and gold; only {owner.folder} has "
            f"{owner.items[odd]['problem_id']!r} in that form); evaluate both on the same set"
        )
    known = bool(ours.get("sampling") and theirs.get("sampling"))
    ours, theirs = flatten(ours), flatten(theirs)
    # A setting that one side does not record was off there.
    off = {key: False if isinstance(value, bool) else None for key, value in (ours | theirs).items()}
    ours, theirs = off | ours, off | theirs
    clashes = [
        f"{key} ({ours[key]!r} and {theirs[key]!r})"
        for key in off
        if ours[key] != theirs[key]
        and key not in ("problems_sha256", "examples_sha256", "sampling.seed")
        and (known or not key.startswith("sampling"))
    ]
    return f"were measured differently: {', '.join(clashes)}; evaluate both with the same settings" if clashes else None


def _flat(run: Run) -> dict[str, Any]:
    if not run.config:
        return {}
    flat: dict[str, Any] = {"method": run.method} | flatten(run.config)
    flat["hardware.precision"] = flat.get("run.hardware.precision", flat.get("hardware.precision"))
    if stages := flat.get("curriculum.stages"):  # A null key of a stage means the same as an absent one.
        flat["curriculum.stages"] = [{key: value for key, value in one.items() if value is not None} for one in stages]
    return flat


def _name(arms: list[Arm]) -> None:
    """Name each arm by the settings that set it apart, and by its folder where those do not suffice."""
    _split([arm for arm in arms if arm.settings], [])
    folders = _tails([os.path.abspath(arm.runs[0].folder) for arm in arms])
    for arm, folder in zip(arms, folders, strict=True):
        arm.name = arm.name or arm.settings.get("method", folder)
        if not arm.runs[0].finished:
            arm.name += " (unfinished)"
    counts = Counter(arm.name for arm in arms)
    for arm, folder in zip(arms, folders, strict=True):
        if counts[arm.name] > 1:
            arm.name += f" [{folder}]"


def _split(arms: list[Arm], words: list[str]) -> None:
    """Divide the arms by the first key on which they differ, and add its value to their names. Repeat in each part."""
    keys = differing(arms)
    if not keys:
        for arm in arms:
            arm.name = ", ".join(words)
        return
    key = keys[0]
    parts = defaultdict(list)
    for arm in arms:
        parts[arm.settings.get(key, "null")].append(arm)
    values = _tails(list(parts)) if key in SELF_EXPLAINING else list(parts)
    leaf = key.rpartition(".")[2]
    if sum(other.rpartition(".")[2] == leaf for other in keys) > 1 or leaf in ("name", "path", "limit", "beta"):
        leaf = key.removesuffix(".name")
    for i, (value, part) in enumerate(zip(values, parts.values(), strict=True), 1):
        if key in SELF_EXPLAINING and value not in ("none", "null"):
            word = value
        else:  # A long value, such as a prompt, is numbered here and spelt out in the table of settings.
            word = f"{leaf}={value}" if len(value) <= 24 and value.isprintable() else f"{leaf} #{i}"
        _split(part, [*words, word])


def _tails(paths: list[str]) -> list[str]:
    """Shorten each path to the shortest ending that no other path has."""
    split = [PurePath(path).parts for path in paths]
    tails = []
    for path, parts in zip(paths, split, strict=True):
        unique = (n for n in range(1, len(parts) + 1) if sum(other[-n:] == parts[-n:] for other in split) == 1)
        length = next(unique, None)
        tails.append(PurePath(*parts[-length:]).as_posix() if length else path)
    return tails
