"""The config files: where Hydra finds them, how it merges them, and which of their keys the user wrote."""

import contextlib
import os
import re
import threading
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import hydra
import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from evaluation.files.keys import flatten
from rewards.errors import UserError
from trainer.cli import ROOT
from trainer.config import suggest

CONF = ROOT / "conf"  # The folder is found by its place, so that a user's own conf package cannot shadow it.
GROUPS = ("experiment", "model", "hardware", "method", "data", "eval", "prompt", "optim", "adapter", "curriculum")
ENV = "hydra/env=tether"  # This choice brings Tether's settings of Hydra to any primary config.
PLUGIN = re.compile(r"hydra/(?:launcher|sweeper)/(submitit|joblib|optuna)(?:_slurm|_local)?")
HYDRA_LOCK = threading.RLock()  # Hydra's state is global, so one thread uses it at a time.


class Merged(NamedTuple):
    tree: DictConfig  # All that the files say, with the `hydra` section and with no interpolation resolved.
    users: dict[str, Any]  # The dotted keys and the choices that the user's own files set.


@dataclass(frozen=True)
class Files:
    """The config files that --config-dir, --config-path and --config-name select."""

    dirs: tuple[Path, ...] = ()
    path: Path = CONF
    name: str = "config"
    merged: dict[tuple[str, ...], Merged] = field(default_factory=dict, compare=False, repr=False)

    @property
    def folders(self) -> list[Path]:
        """The folders in the order in which Hydra searches them."""
        return list(dict.fromkeys([self.path, CONF, *self.dirs]))

    @property
    def own_folders(self) -> list[Path]:
        return [folder for folder in self.folders if folder != CONF]

    @property
    def primary(self) -> Path:
        if not (found := self.find(self.name)):
            raise UserError(f"--config-name: there is no {self.name}.yaml in {' or '.join(map(str, self.folders))}")
        return found[0]

    def find(self, name: str) -> list[Path]:
        return [file for folder in self.folders if (file := folder / f"{name}.yaml").is_file()]

    def is_group(self, key: str) -> bool:
        return key in GROUPS or key.startswith("hydra/") or any((folder / key).is_dir() for folder in self.own_folders)

    def choices(self, group: str) -> list[str]:
        files = [file.relative_to(root / group) for root in self.folders for file in (root / group).rglob("*.yaml")]
        return sorted({file.with_suffix("").as_posix() for file in files})

    def merge(self, lines: tuple[str, ...] = ()) -> Merged:
        """Merge the files once for these lines, since that is slow and the same for every seed of a sweep."""
        if lines not in self.merged:
            self.merged[lines] = merge_files(self, lines)
        return self.merged[lines]


class SearchPath(SearchPathPlugin):
    """Adds any number of folders to Hydra's search path. Hydra's own --config-dir takes only one."""

    folders: Sequence[Path] = ()

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.folders:
            search_path.append("tether", f"file://{folder}")


@contextlib.contextmanager
def using_hydra(files: Files) -> Iterator[None]:
    """Let a Hydra that starts inside this block find the folders of `files`, and tidy up after it."""
    with HYDRA_LOCK:
        Plugins.instance().register(SearchPath)
        SearchPath.folders = files.folders[1:]
        try:
            yield
        finally:
            SearchPath.folders = ()
            for name in ("now", "hydra", "python_version"):  # Hydra registers these resolvers each time it starts.
                OmegaConf.clear_resolver(name)


@contextlib.contextmanager
def composing(files: Files) -> Iterator[None]:
    """Start Hydra's compose API for this block, unless `hydra.main` has started it already."""
    with HYDRA_LOCK, contextlib.ExitStack() as stack:
        if not GlobalHydra.instance().is_initialized():
            stack.enter_context(using_hydra(files))
            stack.enter_context(hydra.initialize_config_dir(str(files.path), version_base="1.3"))
        yield


def merge_files(files: Files, lines: tuple[str, ...]) -> Merged:
    """Merge the files under overrides that choose from groups or set Hydra's keys. Call it inside `composing`."""
    primary, overrides = files.primary, [ENV, *lines]
    try:
        tree = hydra.compose(files.name, overrides, return_hydra_config=True)
        entries = []
        if files.own_folders or "eval" not in tree.hydra.runtime.choices:  # Hydra records no choice for a list.
            loader = GlobalHydra.instance().config_loader()
            entries = loader.compute_defaults_list(files.name, overrides, RunMode.RUN).defaults
        tree = _with_eval_sets(tree, entries, files, overrides)
    except MissingConfigException as error:
        raise UserError(_explain_missing(str(error.missing_cfg_file), lines, files) or one_line(error)) from None
    except (HydraException, yaml.YAMLError, OSError, ValueError) as error:
        raise UserError(one_line(error)) from None
    except (AttributeError, AssertionError):  # OmegaConf raises these for a key below a section that is null.
        if not any(line.lstrip("+").startswith("hydra.sweeper.params") for line in lines):
            raise
        raise UserError("hydra.sweeper.params can be begun only in a file; write -m key=a,b instead") from None
    except KeyError as error:
        raise UserError(f"hydra.job.env_copy: the variable {error} is not set") from None
    for name in set(tree.hydra.job.env_copy):  # The values may be secrets, and every job inherits them anyway.
        with open_dict(tree.hydra.job.env_set) as variables:
            del variables[name]
    if not tree.get("method"):
        raise UserError(f"{primary} chooses no method; to build on Tether's, begin with defaults: [config, _self_]")
    users: dict[str, Any] = {}
    for entry in entries:
        users |= _users_keys(entry, files, tree.hydra.runtime.choices)
    return Merged(tree, users)


def one_line(error: Exception) -> str:
    """Join the lines of one of Hydra's errors, without its search path. Hydra leaves some reasons to the cause."""
    lines = [str(error).partition("Config search path")[0], *str(error.__cause__ or "").splitlines()[:1]]
    return " ".join(" ".join(lines).split())


def absolute(path: str | Path) -> Path:
    return Path(os.path.expanduser(path)).resolve()


def _with_eval_sets(tree: DictConfig, entries: list[ResultDefault], files: Files, overrides: list[str]) -> DictConfig:
    """Make `eval=[a,b]` evaluate on both presets, which Hydra alone would merge into one set.

    The first preset becomes `eval`, and the others go into `eval.sets`.
    """
    paths = [PurePosixPath(one.config_path) for one in entries if one.config_path and one.package == "eval"]
    bases = [one.config_path for one in entries if str(one.parent).startswith("eval/")]  # A preset builds on these.
    paths = [path for path in paths if str(path) not in bases]
    presets = [OmegaConf.select(hydra.compose(str(path)), ".".join(path.parent.parts)) for path in paths if paths[1:]]
    if sum(bool(keys.get("name") or keys.get("path")) for keys in presets) < 2:
        return tree  # The list holds one set, and files of settings for it.
    labels = [path.name for path in paths]
    if len(set(labels)) < len(labels):
        raise UserError(f"eval=[{','.join(labels)}] has two sets of one name; give each once")

    plus = "+" * any(line.startswith("+eval=") for line in overrides)
    others = [line for line in overrides if not line.lstrip("+").startswith("eval=")]
    tree = hydra.compose(files.name, [*others, f"{plus}eval='{paths[0].relative_to('eval')}'"], True)
    sets = {label: OmegaConf.to_container(keys) for label, keys in zip(labels[1:], presets[1:], strict=True)}
    with open_dict(tree):
        tree.eval.sets = OmegaConf.merge(sets, tree.eval.get("sets", {}))  # An experiment's keys beat a preset's.
        tree.eval.label = tree.eval.get("label") or labels[0]
    return tree


def _users_keys(entry: ResultDefault, files: Files, choices: dict[str, str]) -> dict[str, Any]:
    """Check one file of the defaults list, and return what it sets if it is the user's own."""
    found = files.find(name := str(entry.config_path))
    # A file in --config-path is meant to replace Tether's, but one in --config-dir would silently lose to it.
    if len(found) > 1 and "/" in name and (files.path == CONF or not found[0].is_relative_to(files.path)):
        raise UserError(f"{name.replace('/', '=', 1)} names both {' and '.join(map(str, found))}; rename yours")
    if not found or found[0].is_relative_to(CONF):
        return {}
    text = found[0].read_bytes()
    if entry.package == "experiment" and not re.search(rb"(?m)^# *@package", text):
        fault = "has a byte-order mark, which Hydra trips on" if text.startswith(BOM_UTF8) else "lacks its first line"
        raise UserError(f"{found[0]} {fault}; save it as plain UTF-8 that begins with: # @package _global_")
    own, keys = yaml.safe_load(text) or {}, dict[str, Any]()
    if entry.primary and "defaults" not in own:  # A whole config, such as a run's record, sets unread keys too.
        return {}
    for default in own.pop("defaults", []):
        if isinstance(default, dict):
            keys |= {re.split("[/ ]", group)[-1]: choice for group, choice in default.items()}
    when = own.pop("when", None) or {}
    for group, choice in choices.items():
        keys |= when.get(f"{group}={choice}") or {}
    return keys | flatten(own, f"{entry.package}." if entry.package else "", deep=True)


def _explain_missing(missing: str, lines: Sequence[str], files: Files) -> str | None:
    """Say what to do about a choice on the command line that has no file."""
    if plugin := PLUGIN.fullmatch(missing):
        return f"{'='.join(missing.rsplit('/', 1))} needs a plug-in: pip install 'tether-rl[{plugin[1]}]'"
    for group, _, typed in (line.lstrip("+").partition("=") for line in lines):
        if (choice := missing.removeprefix(f"{group}/")) != missing and choice in typed:
            known = sorted({*GlobalHydra.instance().config_loader().get_group_options(group), *files.choices(group)})
            keys = {"model": "model.name", "data": "data.path or data.name", "eval": "eval.path or eval.name"}
            remedy = f"choose from {', '.join(known)}" + (f", or set {keys[group]}" if group in keys else "")
            return f"unknown choice {group}={choice}{suggest(choice, known)} ({remedy})"
    return None
