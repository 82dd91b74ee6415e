"""Find the function or class that a user names, by a dotted path or by a file.

A dotted path is `my_file.mine`. A file is named as `rewards.py:mine` or `sub/dir/evaluation.py:Thing`, relative to
the working folder or to a folder on `sys.path`, such as that of `--config-dir`.
"""

import hashlib
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from rewards.errors import UserError
from rewards.user_code.blame import blame

TETHER_PACKAGES = ("rewards", "evaluation", "trainer", "launch")
TETHER_ROOT = Path(__file__).parents[2]
NAME_FORMS = "a dotted path such as my_file.my_function, or a file and a name such as rewards.py:mine"
# A file whose own name is taken is imported from a made-up package, which stands for the file's folder.
FOLDER_PACKAGE = re.compile(r"^_folder_[0-9a-f]{12}\.?")


def resolve(name: str, key: str = "reward.functions", classes: bool = False) -> Callable[..., Any]:
    """Return the function that `name` stands for, or with `classes` also a class. Errors name the config's `key`."""
    if not is_name(name):
        raise UserError(f"{key}: {name!r} must be {NAME_FORMS}")
    file, attribute = file_of(name), short_name(name)
    place = name[: -len(attribute) - 1]
    if file and not file.is_file():
        raise UserError(f"{key}: there is no file {file} for {name}; give its path from {os.getcwd()}")
    add_search_folder(Path.cwd())
    importlib.invalidate_caches()
    with blame(f"{key}: cannot import {place} for {name}, from {os.getcwd()}"):
        module = _import_file(file.resolve()) if file else importlib.import_module(place)
        found = hasattr(module, attribute)
    if not found:
        own = Path(f"{place}.py")
        if own.exists() and str(own.resolve()) != os.path.realpath(module.__file__ or ""):
            raise UserError(f"{key}: your {own} has the name of an installed package; write {own}:{attribute}")
        raise UserError(f"{key}: {place} has no {attribute!r}; check the spelling of {name}")
    function = getattr(module, attribute)
    if not callable(function) or (inspect.isclass(function) and not classes):
        raise UserError(f"{key}: {name} is not a function; name a function, or an instance that is callable")
    return function


def is_name(text: str) -> bool:
    """Say whether the text has one of the two forms that `resolve` takes. Nothing is imported."""
    if file := file_of(text):
        return "." not in file.stem and text.rpartition(":")[2].isidentifier()
    parts = text.split(".")
    return len(parts) > 1 and parts[-1] != "py" and all(part.isidentifier() for part in parts)


def file_of(name: str) -> Path | None:
    """Return the file of a name such as `rewards.py:mine`, and None for a dotted path. Nothing is imported."""
    file = os.path.expanduser(name.rpartition(":")[0])
    if not file.endswith(".py"):
        return None
    places = [Path(folder, file) for folder in ("", *sys.path)]
    return next(filter(os.path.isfile, places), places[0])


def short_name(name: str) -> str:
    """Return the function's own name, without its module or file, and without the #HASH of a Python object."""
    return re.split(r"[.:]", name)[-1].partition("#")[0]


def plain_module_name(module: str) -> str:
    """Return a module's name without the made-up package, whose own name depends on where the files lie."""
    return FOLDER_PACKAGE.sub("", module)


def add_search_folder(folder: Path) -> None:
    """Let the modules in a user's folder be imported, though never in place of a library or of Tether's packages."""
    for package in TETHER_PACKAGES:
        # Python asks an editable install only after all of `sys.path`, so Tether's package must be imported first.
        clashes = (folder / f"{package}.py").exists() or (folder / package).is_dir()
        if clashes and package not in sys.modules and folder != TETHER_ROOT:
            spec = PathFinder.find_spec(package, [str(TETHER_ROOT)])
            if spec and spec.loader:
                sys.modules[package] = module_from_spec(spec)
                spec.loader.exec_module(sys.modules[package])
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_file(file: Path) -> ModuleType:
    """Import a file under its own name where that is free, so that a neighbour's `import` finds the same module."""
    top = file  # This becomes the outermost package that holds the file, if there is one.
    while (top.parent / "__init__.py").exists():
        top = top.parent
    add_search_folder(file.parent)
    add_search_folder(top.parent)
    name = ".".join(file.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__")
    if _origin(name.partition(".")[0]) in (top, top / "__init__.py"):
        return importlib.import_module(name)
    return importlib.import_module(f"{_folder_package(top.parent)}.{name}")


def _origin(name: str) -> Path | None:
    """Return the file that `import name` gives."""
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = getattr(find_spec(name), "origin", None)
    return Path(origin).resolve() if origin else None


def _folder_package(folder: Path) -> str:
    """Make up a package whose modules are the files in `folder`, and return its name."""
    name = f"_folder_{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}"
    if name not in sys.modules:
        package = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        package.__path__.append(str(folder))
        cloudpickle.register_pickle_by_value(package)  # Another process could not import it by name.
    return name
