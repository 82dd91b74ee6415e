"""Gather what a job needs: Tether's own code, and the user's data, models, configs and Python files.

The user's files keep their places relative to the working folder, so that paths and imports mean the same there.
"""

import ast
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from evaluation.files.keys import flatten
from evaluation.files.shards import matches
from launch.requirements import DISTRIBUTION, own_version
from rewards.errors import UserError
from rewards.user_code.loading import file_of, is_name
from trainer.cli import ROOT
from trainer.cli.compose import Plan
from trainer.cli.files import CONF, GROUPS
from trainer.config import Config, input_paths, quoted

PACKAGES = ("conf", "evaluation", "launch", "rewards", "trainer")
CODE_KEY = re.compile(r"reward\.functions|rollout\.(tools|env)|method\._target_|(?!method\.).+\.verifier")


@dataclass
class Shipment:
    files: list[Path]  # These are the absolute paths of the user's files.
    root: Path  # This folder holds all those files, and the working folder too.
    arguments: list[str]  # In these arguments of the trainer, every local path is relative to the working folder.
    imports: set[str]  # The user's code imports these modules, which are neither shipped nor in the standard library.

    @property
    def folder(self) -> str:
        return Path.cwd().relative_to(self.root).as_posix()


def gather(plan: Plan, overrides: list[str], include: list[Path]) -> Shipment:
    for path in include:
        if not path.exists():
            raise UserError(f"--include: there is no file or folder {path}")
    named = [*include, *(path for job in plan.jobs for path in input_paths(job.config).values())]
    files = {file for path in named for match in matches(Path(os.path.abspath(path))) for file in _files_in(match)}
    # A checkpoint that serves as model.name needs the record of its run.
    records = {file.parents[2] / "config.yaml" for file in files if file.match("checkpoints/step-*/state.json")}
    files.update(filter(Path.is_file, records))
    folders = plan.files.own_folders
    groups = {*GROUPS, *(group for job in plan.jobs for group in job.tree["hydra"]["runtime"]["choices"])}
    for folder in folders:
        files.update(folder.glob("*.yaml"), *((folder / group).rglob("*.yaml") for group in groups))
    modules, imports = _local_code({one for job in plan.jobs for one in named_code(job.config)}, [Path.cwd(), *folders])
    files.update(modules)

    arguments = [f"--config-dir={os.path.relpath(folder)}" for folder in plan.files.dirs]
    if plan.files.path != CONF:
        arguments.append(f"--config-path={os.path.relpath(plan.files.path)}")
    if plan.files.name != "config":
        arguments.append(f"--config-name={plan.files.name}")
    arguments += ["-m"] * plan.is_sweep + _with_relative_paths(plan, overrides)
    root = Path(os.path.commonpath([Path.cwd(), *(file.parent for file in files)]))
    return Shipment(sorted(files), root, arguments, imports)


def named_code(config: Config) -> list[tuple[str, str]]:
    """List each function or class that the config names, by a dotted path or by a file, with the key that names it."""
    values = {key: value for key, value in flatten(asdict(config), deep=True).items() if CODE_KEY.fullmatch(key)}
    names = [(key, name) for key, value in values.items() for name in (value if isinstance(value, list) else [value])]
    return [(key, name) for key, name in names if name and is_name(name)]


def stage(shipment: Shipment, requirements: list[str], folder: Path) -> str:
    """Lay the job's inputs out in `folder`, as links, and return a name that changes whenever they do."""
    places = {f"files/{file.relative_to(shipment.root)}": file for file in shipment.files}
    places |= {f"code/{file.relative_to(ROOT)}": file for name in PACKAGES for file in _files_in(ROOT / name)}
    texts = {
        "requirements.txt": "".join(f"{line}\n" for line in requirements),
        # This is enough for importlib.metadata to give the version that a run records.
        f"code/{DISTRIBUTION.replace('-', '_')}-{own_version()}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: {DISTRIBUTION}\nVersion: {own_version()}\n"
        ),
    }
    for place in (*places, *texts):
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
    for place, file in places.items():
        (folder / place).symlink_to(file)
    for place, text in texts.items():
        (folder / place).write_text(text, encoding="utf-8")
    stamps = sorted((place, file.stat().st_size, file.stat().st_mtime_ns) for place, file in places.items())
    return hashlib.sha256(repr((stamps, texts)).encode()).hexdigest()[:12]


def _files_in(path: Path) -> Iterator[Path]:
    """Yield a file, or a folder's files. Hidden files are left out, since that is where credentials tend to be."""
    if path.is_file():
        yield path
    elif path.is_dir():
        for child in path.iterdir():
            if not child.name.startswith(".") and child.name != "__pycache__":
                yield from _files_in(child)


def _local_code(named: set[tuple[str, str]], folders: list[Path]) -> tuple[set[Path], set[str]]:
    """Return the files of the named code and of the local modules that it imports, and then its other imports."""
    files, waiting, elsewhere = set[Path](), set[str](), set[str]()
    for key, name in named:
        if (file := file_of(name)) is None:
            waiting.add(name.partition(".")[0])
        elif name.startswith(("/", "~")):
            raise UserError(f"{key}: a job cannot find {name}; name the file as {os.path.relpath(file)}")
        else:
            top = file = Path(os.path.abspath(file))
            while (top.parent / "__init__.py").exists():  # A file in a package needs the whole package.
                top = top.parent
            files.update(_files_in(top))
            folders = [*folders, file.parent, top.parent]  # The file may import its neighbours.
    seen = {*PACKAGES, *sys.stdlib_module_names}
    while (
        waiting := {*waiting, *(module for file in files if file.suffix == ".py" for module in _imports(file))} - seen
    ):
        for name in waiting:
            if not (found := [file for folder in folders for file in _module_files(folder / name)]):
                elsewhere.add(name)
            files.update(found)
        seen |= waiting
    return files, elsewhere


def _module_files(path: Path) -> list[Path]:
    if (path / "__init__.py").exists():
        return list(_files_in(path))
    # A plain folder may only share the module's name, as datasets/ does, so only its Python files go.
    return [file for file in (*_files_in(path.with_suffix(".py")), *_files_in(path)) if file.suffix == ".py"]


def _imports(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.msg}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _with_relative_paths(plan: Plan, overrides: list[str]) -> list[str]:
    """Add overrides that name each local input by its path from the working folder."""
    local = [input_paths(job.config) for job in plan.jobs]
    for key in sorted({key for paths in local for key in paths}):
        here: list[Any] = [flatten(asdict(job.config), deep=True).get(key) for job in plan.jobs]
        there = [os.path.relpath(value) if key in paths else value for value, paths in zip(here, local, strict=True)]
        if here == there:
            continue
        typed = [line for line in overrides if line.lstrip("+").startswith(f"{key}=")]
        chosen = {line for job in plan.jobs for line in job.overrides if line.lstrip("+").startswith(f"{key}=")}
        if len(set(there)) > 1 and len(chosen) < 2:
            raise UserError(f"{key} differs between the jobs; write it relative to the working folder, or sweep it")
        values = [quoted(key, value).partition("=")[2] if value else "null" for value in dict.fromkeys(there)]
        overrides = [*(line for line in overrides if line not in typed), f"{key}={','.join(values)}"]
    return overrides
