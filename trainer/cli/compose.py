"""Overrides in, checked configs out. Nothing is written and torch is not imported."""

import copy
import functools
import hashlib
import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rewards.errors import UserError
from trainer.checks import check_config
from trainer.cli.arguments import absolute, parse_arguments
from trainer.cli.files import CONF, GROUPS, Files, config_loader, group_choices
from trainer.cli.files import merge_files as _merge_files
from trainer.cli.given import given_keys
from trainer.cli.overrides import FOLDER_KEYS, flatten, parse_override, set_value
from trainer.config import Config, OptimConfig, RewardConfig
from trainer.keys import INPUT_KEY, literal, override, quoted
from trainer.runs import defaults
from trainer.unread import warn_of_unread

log = logging.getLogger(__name__)


@dataclass
class Job:
    name: str  # its folder within a sweep's
    overrides: list[str]  # with one value of each swept key
    config: Config
    given: dict[str, str] = field(default_factory=dict)  # the keys that the user set, each as it was written
    tree: Any = None  # the config as Hydra holds it: not resolved, and with the `hydra` section
    identity: list[str] = field(default_factory=list)  # overrides that tell its process which job of a sweep it is


@dataclass
class Plan:
    jobs: list[Job]  # under a sweeper that searches, a few that stand for those it will choose
    folder: Path | None  # of the run or the sweep; None asks for a fresh one
    is_sweep: bool
    config_dirs: list[Path]
    files: Files = Files()
    overrides: list[Override] = field(default_factory=list)
    tree: Any = None  # the files merged with nothing swept, which is where Hydra finds its launcher and sweeper
    awaits_objects: bool = False  # whether a Python call may still bring an environment, tools or data

    @property
    def launcher(self) -> str:
        return self.tree.hydra.runtime.choices["hydra/launcher"]

    @property
    def is_contest(self) -> bool:
        return any(job.config.command == "contest" for job in self.jobs)

    @property
    def searches(self) -> bool:
        """Whether the sweeper chooses jobs by their results, and not as a grid."""
        return self.is_sweep and not self.tree.hydra.sweeper._target_.endswith(".BasicSweeper")


def compose_jobs(arguments: list[str]) -> list[Config]:
    """One checked config for each job. `output_dir` is absolute, or None when no folder was named."""
    return [job.config for job in compose_plan(arguments).jobs]


def compose_plan(arguments: list[str], warn: bool = True, awaits_objects: bool = False) -> Plan:
    """With `warn`, also say which of the user's keys will not be read."""
    options = parse_arguments(arguments)
    files = Files(tuple(options.config_dir), options.config_path or CONF, options.config_name)
    merge = functools.cache(_merge_files)  # it is the slow part, and the same for every seed of a sweep
    with config_loader(files) as loader:
        parser = OverridesParser.create(config_loader=loader)
        overrides = read_overrides(parser, options.overrides)
        fixed = [item for item in overrides if not item.is_sweep_override()]
        tree = copy.deepcopy(merge(file_lines(fixed, files, merge), files))
        is_sweep = options.multirun or (tree.hydra.mode == RunMode.MULTIRUN and not options.run)
        if is_sweep and (params := tree.hydra.sweeper.get("params")):
            overrides = read_overrides(parser, [*(f"{key}={params[key]}" for key in params), *options.overrides])
        plan = Plan([], None, is_sweep, options.config_dir, files, overrides, tree, awaits_objects)

        axes = [[parse_override(parser, line) for line in _values(item, plan)] for item in overrides]
        grid = _one_at_a_time(axes) if plan.searches else itertools.product(*axes)
        plan.jobs = [_compose(plan, list(chosen), number, merge, warn) for number, chosen in enumerate(grid)]
    _check_sweep(plan.jobs)
    if plan.is_contest and (len(plan.jobs) > 1 or plan.searches):
        raise UserError("command=contest makes its own sweep; list the values in contest.*, and choose no sweeper")
    if warn:
        warn_of_unread([(job.config, job.given) for job in plan.jobs], is_sweep or plan.is_contest)
    return plan


def compose_batch(plan: Plan, batch: Iterable[Sequence[str]], first: int, job_id: str = "") -> list[Job | UserError]:
    """The jobs that Hydra's sweeper chose, numbered from `first`, or why each cannot run."""
    merge, jobs = functools.cache(_merge_files), list[Job | UserError]()
    # What is not swept is taken as it was typed, since a sweeper writes 007 back as 7.
    fixed = [item for item in plan.overrides if not item.is_sweep_override()]
    order = {item.key_or_group: index for index, item in enumerate(plan.overrides)}
    with config_loader(plan.files):
        for number, lines in enumerate(batch, first):
            lines = [line.replace("experiment='null'", "experiment=null") for line in lines]
            chosen = read_overrides(OverridesParser.create(), [*lines, *(str(item.input_line) for item in fixed)])
            chosen.sort(key=lambda item: order.get(item.key_or_group, len(order)))
            try:
                jobs.append(_compose(plan, chosen, number, merge, warn=False, job_id=job_id))
            except UserError as error:
                jobs.append(error)
    return jobs


def compose_job(plan: Plan, chosen: list[Override], merge: Callable[..., DictConfig]) -> Job:
    """One job with no swept key. Call it in `config_loader`."""
    return _compose(replace(plan, is_sweep=False, overrides=chosen), chosen, 0, merge, warn=False)


def read_overrides(parser: OverridesParser, lines: Iterable[str]) -> list[Override]:
    """Of two values for one key the later wins, as in Hydra."""
    items = (parse_override(parser, line) for line in lines)
    overrides = list({(item.key_or_group, item.is_delete()): item for item in items}.values())
    for item in overrides:
        if item.package is not None:
            raise UserError(f"{item.input_line}: a group cannot be moved with @; write {item.key_or_group}=CHOICE")
    return overrides


def file_lines(overrides: Iterable[Override], files: Files, merge: Callable[..., DictConfig]) -> tuple[str, ...]:
    """Those that bear on the merging of files, with a + just where Hydra wants one."""
    lines = []
    for item in overrides:
        key, line = item.key_or_group, str(item.input_line)
        if item.is_hydra_override() and key not in FOLDER_KEYS:
            lines.append(line)
        elif is_choice(item, files):
            is_usual = key in GROUPS and files.primary == CONF / "config.yaml"
            plus = "" if is_usual or key in merge((), files).hydra.runtime.choices else "+"
            choice = line.partition("=")[2]
            if not item.is_sweep_override() and isinstance(item.value(), str | int | float):
                choice = f"'{item.value()}'"
            lines.append(f"{plus}{key}=" + re.sub(r"(?<![^,(])null(?![^,)])", "'null'", choice))
    return tuple(lines)


def is_choice(item: Override, files: Files) -> bool:
    return files.is_group(item.key_or_group) and not isinstance(item.value(), dict)


def resolve(tree: DictConfig, is_sweep: bool = False) -> tuple[Config, Path | None, str]:
    """The typed config, the folder named for the run or sweep, and the one named for the job within a sweep's."""

    def publish() -> None:  # ${hydra:...} reads a copy of the `hydra` section
        HydraConfig.instance().set_config(tree)
        OmegaConf.set_readonly(tree.hydra, False)

    publish()
    try:
        folder = tree.output_dir or (tree.hydra.sweep.dir if is_sweep else tree.hydra.run.dir)
        subdir = tree.hydra.sweep.subdir if is_sweep else ""
        for key, value in flatten(OmegaConf.to_container(tree)).items():
            if INPUT_KEY.fullmatch(key) and str(value).startswith("~"):  # a shell may leave it after an =
                OmegaConf.update(tree, key, os.path.expanduser(value))
        # A fresh folder has no name yet. The config is resolved again when it has.
        tree.hydra.runtime.output_dir = literal(str(absolute(folder or ".") / subdir))
        publish()
        values: dict[str, Any] = {item.name: tree[item.name] for item in fields(Config)}
        values |= {key: OmegaConf.to_object(value) for key, value in values.items() if OmegaConf.is_config(value)}
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return Config(**values), absolute(folder) if folder else None, subdir


def _values(item: Override, plan: Plan) -> list[str]:
    """An override for each value of a swept key. Of an interval or range that is searched, one near each end."""
    line, key = str(item.input_line), item.key_or_group
    if not item.is_sweep_override():
        return [line]
    if not plan.is_sweep:
        raise UserError(f"{line} has several values: add -m to sweep, or write a list '{key}=[a,b]' or '{key}=\"a,b\"'")
    if item.is_hydra_override():
        raise UserError(f"{line}: Hydra's own keys cannot be swept; quote text twice, as '{key}=\"a,b\"'")
    values: list[Any] = list(item.sweep_string_iterator()) if item.is_discrete_sweep() else []
    if plan.searches and isinstance(span := item.value(), IntervalSweep):
        ends: Any = (span.start, span.end)
        inside = [float(f"{near + (far - near) / 1000:.6g}") for near, far in (ends, ends[::-1])]
        values = list(ends) if all(isinstance(end, int) for end in ends) else inside
    elif plan.searches and item.is_range_sweep():
        values = values[:1] + values[1:][-1:]
    if not values:
        raise UserError(f"{line} gives no list of values to sweep; write {key}=a,b or {key}=range(0,3)")
    return [f"{item.get_key_element()}={value}" for value in values]


def _one_at_a_time(axes: list[list[Override]]) -> list[list[Override]]:
    first = [values[0] for values in axes]
    others = [[*first[:at], value, *first[at + 1 :]] for at, values in enumerate(axes) for value in values[1:]]
    return [first, *others]


def _compose(
    plan: Plan, chosen: list[Override], number: int, merge: Callable[..., DictConfig], warn: bool, job_id: str = ""
) -> Job:
    """Hydra merges the files. Then come the `when` values of the choices made, and last the command line's."""
    fixed = {item.key_or_group for item in plan.overrides if not item.is_sweep_override()}
    swept = {item.key_or_group: str(item.input_line) for item in chosen if item.key_or_group not in fixed}
    try:
        tree = copy.deepcopy(merge(file_lines(chosen, plan.files, merge), plan.files))
        OmegaConf.copy_cache(plan.tree, tree)  # one ${now:...} for the whole sweep
        _apply_when(tree, plan.files)
        for item in chosen:
            if item.key_or_group in FOLDER_KEYS or not (item.is_hydra_override() or is_choice(item, plan.files)):
                typed = str(item.input_line).partition("=")[2]
                set_value(tree, item.key_or_group, item.value(), typed=typed, add=item.is_add() or item.is_force_add())
        identity = _identify(tree, plan, chosen, swept, number, job_id)
        given = given_keys(tree, chosen, plan.files)

        unchosen = _unchosen(tree, given, plan.files)
        config, folder, subdir = resolve(tree, plan.is_sweep)
        defaults.leave_open(config, unchosen)
        defaults.settle(config)
        if _copy_open_keys(config, tree):  # other keys, and the folder's name, may refer to these
            config, folder, subdir = _resolve_again(config, tree, plan.is_sweep)
        name = subdir or _folder_name(swept.values())
        place = folder / name if folder and plan.is_sweep else folder
        kept = defaults.settle(config, place, folder if plan.is_sweep else None) if place else {}
        if (said := {key: value for key, value in kept.items() if key not in defaults.FORMER}) and warn:
            log.warning("%s keeps the values it began with: %s", place, " ".join(map(override, said, said.values())))
        _copy_open_keys(config, tree)
        if (place and _restore_former(tree, place, {item.key_or_group for item in chosen}, warn)) or kept:
            config = _resolve_again(config, tree, plan.is_sweep)[0]
        if config.command == "sft" and "sft.evaluate" not in given and {"eval.name", "eval.path"} & given.keys():
            tree.sft.evaluate = config.sft.evaluate = bool(config.eval.name or config.eval.path)
        check_config(config, plan.awaits_objects)
        if tree.hydra.job.chdir:
            raise UserError("hydra.job.chdir has no effect here: paths and imports start from the working folder")
    except UserError as error:
        raise UserError(f"job {' '.join(swept.values())}: {error}" if swept else str(error)) from None
    OmegaConf.copy_cache(tree, plan.tree)
    if number and folder != plan.folder:
        raise UserError("with -m, output_dir names the sweep's one folder, so it cannot differ between jobs")
    plan.folder = folder
    if place:
        config.output_dir = str(place)
    # A job's own process sees only its own folder, so it is told what the sweep or the contest keeps.
    lines = [*(str(item.input_line) for item in chosen), *map(override, kept, kept.values())]
    return Job(name, lines, config, given, tree, identity)


def _unchosen(tree: DictConfig, given: Container[str], files: Files) -> list[str]:
    """The keys that `defaults.settle` may fill in. An experiment's rate and rewards count as chosen."""
    written = _written(tree)
    chosen = [key for key, value in written.items() if key in given or "${" in str(value)]
    if OmegaConf.is_missing(tree.optim, "lr"):
        tree.optim.lr = OptimConfig.lr
    else:
        chosen.append(defaults.LR)
    if written[defaults.REWARDS] != RewardConfig().functions:
        chosen.append(defaults.REWARDS)
    if files.primary.parent != CONF and "defaults" not in OmegaConf.load(files.primary):
        return []  # a whole config, such as a run's .hydra/config.yaml, has chosen every value
    return [key for key in defaults.KEYS if key not in chosen]


def _written(tree: DictConfig) -> dict[str, Any]:
    """The values of the keys that may be open, with no interpolation resolved."""
    names = [key.split(".") for key in defaults.KEYS]
    sections: Any = {section: OmegaConf.to_container(tree[section]) for section in dict(names)}
    return {f"{section}.{name}": sections[section][name] for section, name in names}


def _copy_open_keys(config: Config, tree: DictConfig) -> bool:
    """Write their values into the tree, and say whether that changed it."""
    written = _written(tree)
    changed = {key: one.value for key, one in defaults.open_keys(config).items() if one.value != written[key]}
    for key, value in changed.items():
        OmegaConf.update(tree, key, _as_literal(value), merge=False)
    return bool(changed)


def _as_literal(value: Any) -> Any:
    """Text from a run's record stays text, even where it looks like an interpolation."""
    if isinstance(value, dict):
        return {name: _as_literal(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_literal, value))
    return literal(value) if isinstance(value, str) else value


def _resolve_again(config: Config, tree: DictConfig, is_sweep: bool) -> tuple[Config, Path | None, str]:
    again, folder, subdir = resolve(tree, is_sweep)
    return defaults.carry_open(config, again), folder, subdir


def _apply_when(tree: DictConfig, files: Files) -> None:
    when: Any = OmegaConf.to_container(tree.when)
    for condition, values in when.items():
        group, _, choice = condition.partition("=")
        holds = tree.hydra.runtime.choices.get(group) == choice
        if not (holds or (group and choice in group_choices(group, files.own_folders))) or not isinstance(values, dict):
            raise UserError(
                f"when: {condition!r} must be a choice, such as method=quatro, with keys and values under it"
            )
        for key, value in values.items() if holds else ():
            set_value(tree, key, value)


def _identify(
    tree: DictConfig, plan: Plan, chosen: list[Override], swept: dict[str, str], number: int, job_id: str
) -> list[str]:
    """Fill in what Hydra knows of a job when it runs one, so that interpolations can be checked beforehand."""
    job, style = tree.hydra.job, tree.hydra.job.config.override_dirname
    own = {item.key_or_group: str(item.input_line) for item in chosen if not item.is_hydra_override()}
    tree.hydra.overrides.task = list(own.values())
    tree.hydra.overrides.hydra = [str(item.input_line) for item in chosen if item.is_hydra_override()]
    lines = [line for key, line in (swept if plan.is_sweep else own).items() if key not in style.exclude_keys]
    name = _folder_name(lines) if plan.is_sweep else style.item_sep.join(sorted(lines)).replace("=", style.kv_sep)
    job.override_dirname = name
    if plan.is_sweep or OmegaConf.is_missing(job, "num"):
        job.num, job.id = number, job_id or str(number)
    return [f"hydra.job.num={job.num}", quoted("hydra.job.id", job_id or str(job.num))]


def _restore_former(tree: DictConfig, folder: Path, given: Container[str], warn: bool) -> bool:
    """So that the command that began a run still resumes it after its preset has changed."""
    former = {key: value for key, value in tree.former.items() if key not in given}
    try:
        stored = yaml.safe_load((folder / "config.yaml").read_bytes()) if former else None
    except (OSError, yaml.YAMLError):  # no run yet, or a damaged one, which the run itself reports
        return False
    if not stored or not former.items() <= flatten(stored).items():
        return False
    if warn:
        log.warning("%s keeps the values it began with: %s", folder, " ".join(f"{k}={v}" for k, v in former.items()))
    for key, value in former.items():
        set_value(tree, key, value)
    return True


def _folder_name(swept: Iterable[str]) -> str:
    """Sorted, so that the order typed does not matter. A hash keeps apart the names that had to be changed."""
    name = ",".join(sorted(line.lstrip("+") for line in swept)) or "run"
    safe = re.sub(r"[^A-Za-z0-9=,.+_-]+", "_", name)[:120]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _check_sweep(jobs: list[Job]) -> None:
    if len({job.config.sweep.parallel for job in jobs}) > 1:
        raise UserError("sweep.parallel cannot differ between the jobs of a sweep")
    for name, count in Counter(job.name for job in jobs).items():
        if count > 1:
            raise UserError(f"{count} jobs would share the folder {name}; give each value once")
    for repo, count in Counter(job.config.hub.repo for job in jobs).items():
        if repo and count > 1:
            raise UserError(f"{count} jobs would push to {repo}; give each its own, as in 'hub.repo={repo}-${{seed}}'")
