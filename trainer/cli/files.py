"""The config files: where Hydra finds them, their merging, and one line for what is wrong in them."""

import contextlib
import copy
import re
import threading
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.version import VersionBase
from omegaconf import MISSING, DictConfig, OmegaConf, open_dict
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from rewards.errors import UserError
from trainer.cli.eval_sets import load_with_sets
from trainer.cli.overrides import unknown_key
from trainer.config import Config, DataConfig, EvalConfig, OptimConfig, PromptConfig
from trainer.keys import suggest

CONF = Path(__file__).resolve().parents[2] / "conf"  # by place, so that a user's own conf/ cannot shadow it
GROUPS = ("experiment", "model", "hardware", "method", "data", "eval", "prompt", "optim", "adapter", "curriculum")
ENV = "hydra/env=tether"  # brings the schema and Tether's settings of Hydra, whatever the primary config
EXTRAS = {
    "hydra/launcher/submitit_slurm": "submitit",
    "hydra/launcher/submitit_local": "submitit",
    "hydra/launcher/joblib": "joblib",
    "hydra/sweeper/optuna": "optuna",
}
_lock = threading.RLock()


@dataclass
class Schema(Config):
    """What a YAML file may hold. `when` maps a choice, such as `method=quatro`, to values that apply only with it."""

    # These start empty, or every choice of their group would inherit from the default one.
    method: dict[str, Any] = field(default_factory=dict)
    data: DataConfig = field(default_factory=DataConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    prompt: PromptConfig = field(default_factory=PromptConfig)
    when: dict[str, Any] = field(default_factory=dict)
    former: dict[str, Any] = field(default_factory=dict)  # what a preset once set, for the runs begun with it


@dataclass(frozen=True)
class Files:
    """--config-dir, --config-path and --config-name."""

    dirs: tuple[Path, ...] = ()
    path: Path = CONF
    name: str = "config"

    @property
    def folders(self) -> list[Path]:
        """In the order of the search."""
        return list(dict.fromkeys([self.path, CONF, *self.dirs]))

    @property
    def own_folders(self) -> list[Path]:
        return [folder for folder in self.folders if folder != CONF]

    @property
    def primary(self) -> Path:
        for folder in self.folders:
            if (file := folder / f"{self.name}.yaml").is_file():
                return file
        raise UserError(f"--config-name: there is no {self.name}.yaml in {' or '.join(map(str, self.folders))}")

    def is_group(self, key: str) -> bool:
        return key in GROUPS or key.startswith("hydra/") or any((folder / key).is_dir() for folder in self.own_folders)


class SearchPath(SearchPathPlugin):
    """Hydra's own --config-dir takes one folder."""

    folders: Sequence[Path] = ()

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.folders:
            search_path.append("tether", f"file://{folder}")


@contextlib.contextmanager
def own_hydra(files: Files) -> Iterator[None]:
    """Hydra's state is global. Inside this block it is Tether's, and afterwards the calling program's again."""
    with _lock, contextlib.ExitStack() as stack:
        plugins, store = Plugins.instance(), ConfigStore.instance()

        def swap(owner: object, name: str, value: Any) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        swap(GlobalHydra.instance(), "hydra", None)
        swap(HydraConfig.instance(), "cfg", None)
        swap(VersionBase.instance(), "version_base", None)
        swap(JobRuntime(), "conf", OmegaConf.create())
        swap(BaseContainer, "_resolvers", dict(BaseContainer._resolvers))
        # Only Hydra's own: a program's "config" would be merged into ours.
        swap(store, "repo", {name: store.repo[name] for name in ("hydra", "_dummy_empty_config_.yaml")})
        for name in ("plugin_type_to_subclass_list", "class_name_to_class"):
            swap(plugins, name, copy.deepcopy(getattr(plugins, name)))
        swap(SearchPath, "folders", files.folders[1:])
        plugins.register(SearchPath)
        store.store(name="tether_schema", node=Schema)
        yield


@contextlib.contextmanager
def config_loader(files: Files) -> Iterator[ConfigLoader]:
    with own_hydra(files):
        # The rate is left missing, so that the merged tree tells whether any file has set it.
        ConfigStore.instance().store(name="tether_schema", node=Schema(optim=OptimConfig(lr=MISSING)))
        hydra.initialize_config_dir(str(files.path), job_name="tether", version_base="1.3")
        yield GlobalHydra.instance().config_loader()


def merge_files(lines: tuple[str, ...], files: Files) -> DictConfig:
    """Hydra's merge, under overrides that choose from groups or set Hydra's own keys. Call it in `config_loader`."""
    primary = files.primary
    choices = {group.lstrip("+"): choice.strip("'") for group, _, choice in (line.partition("=") for line in lines)}
    for group in choices.keys() & GROUPS:
        for choice in _listed(choices[group]):
            _check_file(group, choice, files)
    offer_no_experiment(lines)
    try:
        tree = load_with_sets(GlobalHydra.instance().config_loader(), files.name, [ENV, *lines])
    except (HydraException, yaml.YAMLError, OSError, ValueError) as error:
        if isinstance(error, MissingConfigException):
            _explain_missing(str(error.missing_cfg_file), choices, files)
        raise UserError(one_line(error)) from None
    except (AttributeError, AssertionError):  # OmegaConf's, on a key below a section that is null
        if not (keys := [key for key in choices if key.startswith("hydra.sweeper.params")]):
            raise
        raise UserError(f"{keys[0]} can be begun only in a file; on the command line, write -m key=a,b") from None
    except KeyError as error:
        raise UserError(f"hydra.job.env_copy: the variable {error} is not set") from None
    for name in set(tree.hydra.job.env_copy):  # they may be secrets, and every job inherits the environment anyway
        with open_dict(tree.hydra.job.env_set) as variables:
            del variables[name]
    if not tree.method and "method" not in tree.hydra.runtime.choices:
        raise UserError(f"{primary} chooses no method; to build on Tether's, begin with defaults: [config, _self_]")
    return tree


def offer_no_experiment(lines: Sequence[str]) -> None:
    """Hydra's command line cannot choose null, so an empty config takes that name where it is asked for."""
    if any(line.lstrip("+").startswith("experiment=") and "'null'" in line for line in lines):
        ConfigStore.instance().store(group="experiment", name="null", node={}, package="_global_")


def group_choices(group: str, config_dirs: Sequence[Path]) -> list[str]:
    files = [(file, folder / group) for folder in (CONF, *config_dirs) for file in (folder / group).rglob("*.yaml")]
    return sorted({file.relative_to(root).with_suffix("").as_posix() for file, root in files})


def one_line(error: Exception) -> str:
    """One line from Hydra's many. It begins with the file at fault."""
    cause = error.__context__
    where = str(error).partition(":")[0]
    if isinstance(cause, ConfigKeyError | ConfigAttributeError) and where.startswith("In "):
        return f"{where}: {unknown_key(OmegaConf.structured(Schema), str(cause.full_key))}"
    if isinstance(cause, OmegaConfBaseException):
        return f"{where.splitlines()[0] if where else 'config'}: {cause.full_key}: {str(cause).splitlines()[0]}"
    return " ".join(str(error).partition("Config search path")[0].split())


def _explain_missing(missing: str, choices: dict[str, str], files: Files) -> None:
    if extra := EXTRAS.get(missing):
        raise UserError(f"{'='.join(missing.rsplit('/', 1))} needs a plug-in: pip install 'tether-rl[{extra}]'")
    for group, choice in ((name, one) for name in choices for one in _listed(choices[name])):
        if missing == f"{group}/{choice}":
            known = GlobalHydra.instance().config_loader().get_group_options(group)
            known = sorted({*known, *group_choices(group, files.own_folders)})
            other = {"model": "model.name", "data": "data.path or data.name", "eval": "eval.path or eval.name"}
            raise UserError(
                f"unknown choice {group}={choice}{suggest(choice, known)} (choose from {', '.join(known)}"
                + (f", or set {other[group]})" if group in other else ")")
            )


def _listed(choice: str) -> list[str]:
    return [one.strip(" '\"") for one in choice[1:-1].split(",")] if choice.startswith("[") else [choice]


def _check_file(group: str, choice: str, files: Files) -> None:
    # What is in --config-path is meant to replace Tether's. What is in --config-dir would silently lose to it.
    found = [file for folder in files.folders if (file := folder / group / f"{choice}.yaml").exists()]
    if len(found) > 1 and (files.path == CONF or not found[0].is_relative_to(files.path)):
        raise UserError(f"{group}={choice} names both {' and '.join(sorted(map(str, found)))}; rename yours")
    if group == "experiment" and found and not re.search(rb"(?m)^# *@package", start := found[0].read_bytes()[:512]):
        fault = "has a byte-order mark, which Hydra trips on" if start.startswith(BOM_UTF8) else "lacks its first line"
        raise UserError(f"{found[0]} {fault}; save it as plain UTF-8 that begins with: # @package _global_")
