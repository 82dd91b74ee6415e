"""Turn a command line into a checked config for each job. Nothing is written, and torch is not imported."""

import contextlib
import hashlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from evaluation.files.keys import flatten
from rewards.errors import UserError
from trainer.cli.arguments import parse_arguments
from trainer.cli.files import CONF, GROUPS, Files, absolute, composing
from trainer.cli.overrides import Tree, check_own_keys, job_tree, key_of, merging_lines, read_overrides, slot_of
from trainer.config import Config, StageConfig, check_value, literal, override, quoted, schema, warn_of_unread
from trainer.config.table import find_key
from trainer.runs.defaults import build_config, kept_values, warn_of_kept

CHECKED = "TETHER_KEYS_CHECKED"  # A sweep or a launch sets this variable, since it has reported the unread keys.
# A choice from one of these groups counts as setting this key. In the other groups, it counts as setting `name`.
CHOICE_KEYS = {"method": "_target_", "prompt": "style", "curriculum": "stages", "hardware": "device"}


@dataclass
class Job:
    name: str  # The job's folder has this name within the sweep's folder.
    overrides: list[str]  # These overrides hold one value of each swept key.
    config: Config
    given: dict[str, str]  # The user set these keys, and each maps to the way in which it was written.
    tree: Tree  # This is the config with its interpolations unresolved, and with the `hydra` section.
    identity: list[str]  # These overrides tell the job's process which job of the sweep it is.


@dataclass
class Plan:
    """What a command line asks for: one run, a sweep or a contest."""

    files: Files
    overrides: list[Override]
    hydra: Tree  # This is the `hydra` section, which names the launcher and the sweeper.
    is_sweep: bool
    awaits_objects: bool = False  # A Python call may still bring an environment, tools or data.
    jobs: list[Job] = field(default_factory=list)  # Under a search, a few jobs stand for those that it will choose.
    folder: Path | None = None  # The user named this folder for the run or the sweep. None asks for a fresh one.
    clock: DictConfig = field(default_factory=OmegaConf.create)  # Its cache gives all jobs the same ${now:...}.

    @property
    def launcher(self) -> str:
        return self.hydra["runtime"]["choices"]["hydra/launcher"]

    @property
    def is_contest(self) -> bool:
        return any(job.config.command == "contest" for job in self.jobs)

    @property
    def searches(self) -> bool:
        """Whether the sweeper chooses jobs by their results, and not as a grid."""
        return self.is_sweep and not self.hydra["sweeper"]["_target_"].endswith(".BasicSweeper")


def compose_jobs(arguments: list[str]) -> list[Config]:
    """Return one checked config for each job. Its `output_dir` is absolute, or None when no folder was named."""
    return [job.config for job in compose_plan(arguments).jobs]


def compose_plan(arguments: list[str], warn: bool = True, awaits_objects: bool = False) -> Plan:
    """Compose and check every job. With `warn`, also say which keys are unread, and which a begun run keeps."""
    options = parse_arguments(arguments)
    files = options.files
    with composing(files):
        overrides = read_overrides(options.overrides)
        fixed = [item for item in overrides if not item.is_sweep_override()]
        settings: Any = files.merge(merging_lines(fixed, files)).tree.hydra
        is_sweep = options.multirun or (settings.mode == RunMode.MULTIRUN and not options.run)
        if is_sweep and (params := settings.sweeper.get("params")):
            overrides = read_overrides([*(f"{key}={params[key]}" for key in params), *options.overrides])
        settings = OmegaConf.to_container(settings)
        plan = Plan(files, overrides, settings, is_sweep, awaits_objects)
        axes = [[read_overrides([line])[0] for line in _swept_lines(item, plan)] or [item] for item in overrides]
        grid = _one_at_a_time(axes) if plan.searches else itertools.product(*axes)
        plan.jobs = [compose_job(plan, chosen, number) for number, chosen in enumerate(grid)]
    _check_sweep(plan)
    for job in plan.jobs if warn else ():
        warn_of_kept(job.config)
    if warn and CHECKED not in os.environ:
        warn_of_unread([(job.config, job.given) for job in plan.jobs], is_sweep or plan.is_contest)
    return plan


def compose_trial(plan: Plan, lines: Sequence[str], number: int, job_id: str = "") -> Job:
    """Compose the job that Hydra's sweeper chose with these overrides."""
    # A fixed key is taken as it was typed, since a sweeper writes 007 back as 7.
    fixed = [item for item in plan.overrides if not item.is_sweep_override()]
    order = {slot_of(item): index for index, item in enumerate(plan.overrides)}
    with composing(plan.files):
        drawn = read_overrides(line.replace("experiment='null'", "experiment=null") for line in lines)
        chosen = [*fixed, *(item for item in drawn if slot_of(item) not in map(slot_of, fixed))]
        return compose_job(plan, sorted(chosen, key=lambda item: order.get(slot_of(item), len(order))), number, job_id)


def compose_job(plan: Plan, chosen: Sequence[Override], number: int = 0, job_id: str = "", output: str = "") -> Job:
    """Compose one job inside `composing`. `output` is the folder that the run has claimed, if it has done so."""
    files, fixed = plan.files, {slot_of(item) for item in plan.overrides if not item.is_sweep_override()}
    swept = {key_of(item): str(item.input_line) for item in chosen if plan.is_sweep and slot_of(item) not in fixed}
    folder: Path | None = None
    name = _folder_name(swept.values())

    def resolve(changes: dict[str, Any]) -> tuple[Tree, Path | None]:
        """Resolve the tree for `build_config`, after it has given values to defaults that follow other keys."""
        nonlocal folder, name
        for key, value in changes.items():
            section, _, last = key.partition(".")
            tree[section][last] = _map_texts(literal, value)
        values, folder, subdir = _resolve(tree, plan)
        name = subdir or name
        values["output_dir"] = folder and str(folder / name if plan.is_sweep else folder)
        return values, folder if plan.is_sweep else None

    try:
        merged = files.merge(merging_lines(chosen, files))
        tree = job_tree(merged.tree, chosen, files)
        if CHECKED not in os.environ:
            check_own_keys(tree, str([merged.tree, *(item.input_line for item in (*plan.overrides, *chosen))]))
        tree["output_dir"] = literal(output) or tree["output_dir"]
        if tree["hydra"]["job"]["chdir"]:
            raise UserError("hydra.job.chdir has no effect here: paths and imports start from the working folder")
        identity = _identify(tree["hydra"], chosen, swept if plan.is_sweep else None, number, job_id)
        given = _given_keys(merged.users, chosen)
        whole = files.primary.parent != CONF and "defaults" not in OmegaConf.load(files.primary)
        config = build_config(tree, given, resolve, whole, plan.awaits_objects)
    except UserError as error:
        raise UserError(f"job {' '.join(swept.values())}: {error}" if swept else str(error)) from None
    if number and folder != plan.folder:
        raise UserError("with -m, output_dir names the sweep's one folder, so it cannot differ between jobs")
    plan.folder = folder
    # A job's own process sees only its own folder, so it is told which values the sweep or the contest keeps.
    kept = [override(key, value) for key, value in kept_values(config).items()]
    return Job(name, [*(str(item.input_line) for item in chosen), *kept], config, given, tree, identity)


def interpolating(tree: Tree) -> DictConfig:
    """The tree as a config whose ${hydra:key} reads the tree's own `hydra` section, and not Hydra's global one."""
    pattern = re.compile(r"(?<!\\)((?:\\\\)*\$\{hydra):")  # An odd number of backslashes escapes an interpolation.
    return OmegaConf.create(_map_texts(lambda text: pattern.sub(r"\1.", text), tree))


def _resolve(tree: Tree, plan: Plan) -> tuple[Tree, Path | None, str]:
    """Return the config's values, the folder named for the run or the sweep, and the one named for a sweep's job."""
    try:
        view = interpolating(_typed(tree))
        OmegaConf.copy_cache(plan.clock, view)
        named = view.output_dir or (view.hydra.sweep.dir if plan.is_sweep else view.hydra.run.dir)
        folder, subdir = absolute(str(named or ".")), str(view.hydra.sweep.subdir) if plan.is_sweep else ""
        tree["hydra"]["runtime"]["output_dir"] = view.hydra.runtime.output_dir = literal(str(folder / subdir))
        values = {name: view[name] for name in schema()}
        for name in [name for name, value in values.items() if OmegaConf.is_config(value)]:
            values[name] = OmegaConf.to_container(values[name], resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    OmegaConf.copy_cache(view, plan.clock)
    return values, folder if named else None, subdir


def _typed(value: Any, name: str = "") -> Any:
    """Give plain values their keys' types, so that ${kl.beta} names the same folder whether it was 0 or 0.0."""
    if isinstance(value, dict):
        defaults = asdict(StageConfig()) if re.fullmatch(r"curriculum\.stages\.\d+", name) else {}
        defaults.pop("steps", None)  # Every stage must give its own.
        return {key: _typed(item, f"{name}.{key}".lstrip(".")) for key, item in (defaults | value).items()}
    if name == "curriculum.stages" and isinstance(value, list):
        return [_typed(stage, f"{name}.{index}") for index, stage in enumerate(value)]
    if find_key(name) and value is not None and "${" not in str(value):
        with contextlib.suppress(UserError):  # The config reports a wrong value later.
            return check_value(name, value, strict=False)
    return value


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _map_texts(change, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _swept_lines(item: Override, plan: Plan) -> list[str]:
    """Write an override for each value of a swept key. For a searched interval or range, take a value near each end."""
    line, key = item.input_line, item.key_or_group
    if not item.is_sweep_override():
        return []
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
    """Try every value of every key once, beside the first values of the other keys."""
    first = [values[0] for values in axes]
    others = [[*first[:at], value, *first[at + 1 :]] for at, values in enumerate(axes) for value in values[1:]]
    return [first, *others]


def _identify(
    hydra: Tree, chosen: Sequence[Override], swept: dict[str, str] | None, number: int, job_id: str
) -> list[str]:
    """Fill in what Hydra knows of a job only once it runs it, and return the overrides that tell the job's process."""
    job, style = hydra["job"], hydra["job"]["config"]["override_dirname"]
    own = {key_of(item): str(item.input_line) for item in chosen if not item.is_hydra_override()}
    hydras = [str(item.input_line) for item in chosen if item.is_hydra_override()]
    hydra["overrides"] = {"hydra": hydras, "task": list(own.values())}
    lines = [line for key, line in (own if swept is None else swept).items() if key not in style["exclude_keys"]]
    joined = style["item_sep"].join(sorted(lines)).replace("=", style["kv_sep"])
    job["override_dirname"] = joined if swept is None else _folder_name(lines)
    if swept is not None or job["num"] == "???":
        job["num"], job["id"] = number, job_id or str(number)
    return [f"hydra.job.num={job['num']}", quoted("hydra.job.id", job_id or str(job["num"]))]


def _given_keys(from_files: dict[str, Any], chosen: Sequence[Override]) -> dict[str, str]:
    """Map each key that the user set, in a file or on the command line, to the way in which it was written."""
    values = dict(from_files)
    for item in chosen:
        if item.is_delete():
            values = {key: value for key, value in values.items() if not f"{key}.".startswith(f"{key_of(item)}.")}
        else:
            values |= flatten(item.value(), f"{key_of(item)}.", deep=True)
    sections = tuple(f"{name}." for name in schema())
    given = {re.sub(r"\[(\d+)\]", r".\1", key): key for key in values if key.startswith(sections)}
    groups = [group for group in GROUPS[1:] if isinstance(values.get(group), str | list)]
    return given | {f"{group}.{CHOICE_KEYS.get(group, 'name')}": f"{group}={values[group]}" for group in groups}


def _folder_name(swept: Iterable[str]) -> str:
    """Name a job by its swept values, in sorted order. A hash keeps apart the names that had to be made safe."""
    name = ",".join(sorted(line.lstrip("+") for line in swept)) or "run"
    safe = re.sub(r"[^A-Za-z0-9=,.+_-]+", "_", name)[:120]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _check_sweep(plan: Plan) -> None:
    if len({job.config.sweep.parallel for job in plan.jobs}) > 1:
        raise UserError("sweep.parallel cannot differ between the jobs of a sweep")
    for name, count in Counter(job.name for job in plan.jobs).items():
        if count > 1:
            raise UserError(f"{count} jobs would share the folder {name}; give each value once")
    for repo, count in Counter(job.config.hub.repo for job in plan.jobs).items():
        if repo and count > 1:
            raise UserError(f"{count} jobs would push to {repo}; give each its own, as in 'hub.repo={repo}-${{seed}}'")
    if plan.is_contest and (len(plan.jobs) > 1 or plan.searches):
        raise UserError("command=contest makes its own sweep; list the values in contest.*, and choose no sweeper")
