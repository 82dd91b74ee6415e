"""Follow a user's function or class to all the code and data of theirs that it uses.

That gives the hashes by which an edit is noticed, and says whether a tool shares any state with the process.
"""

import ast
import hashlib
import inspect
import json
import linecache
import os
import re
import sys
import sysconfig
import time
from collections import UserDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, timedelta
from enum import Enum
from functools import cached_property, partial
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from numbers import Number
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from rewards.user_code import syntax
from rewards.user_code.loading import TETHER_PACKAGES, plain_module_name
from rewards.user_code.secrets import CREDENTIAL, hide_values

STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
MAX_DEPTH = 60
MANY_ITEMS = 1000
# A value that is made with one of these differs from run to run, so the statement that makes it counts in its place.
VOLATILE = {
    *("environ", "getenv", "time", "now", "today", "monotonic", "perf_counter", "random", "uuid4", "getpid"),
    *("time_ns", "monotonic_ns", "perf_counter_ns", "utcnow", "strftime"),
    *("gethostname", "tempfile", "mkdtemp", "mkstemp", "TemporaryDirectory", "NamedTemporaryFile"),
}
UNORDERED = {"set", "frozenset", "Set", "SetComp"}  # The order of a set's strings differs from process to process.
WEEK_SECONDS = 7 * 24 * 3600
CONTAINERS = (list, tuple, set, frozenset, deque)
STATELESS = ("member_descriptor", "method_descriptor", "ufunc", "_ArrayFunctionDispatcher", "object")
CONSTANTS = (Number, bytes, range, date, timedelta)


class Reach:
    """A Reach holds all the code and data that `root` uses.

    `changed` names the variables that other code in the process changes. Those count as state, and not as settings.
    """

    def __init__(self, root: Any, changed: Iterable[str] = ()) -> None:
        inner = root
        while isinstance(inner, partial):
            inner = inner.func
        self.home = getattr(inner, "__module__", None) or "__main__"
        self.changed = set(changed)
        self.words: set[str] = set()  # These are all the names and strings in the code, columns among them.
        self.libraries: set[str] = set()
        self._environment: dict[str, str] = {}  # This maps a value to the environment variable that holds it.
        known = None
        while known != (known := (len(self.changed), len(self.words))):  # Each walk uses what the last one has learnt.
            self.state: list[str] = []  # Each entry describes something that the code shares with the process.
            self.tables: list[str] = []  # These are the mutable variables that the code uses.
            self.functions: list[FunctionType] = []
            self._parts: dict[str, list[Any]] = defaultdict(list)
            self._seen: dict[int, Any] = {}
            self._followed: set[tuple[str, str]] = set()  # These variables count by their statements.
            self._open: list[int] = []
            self._described: dict[int, tuple[int, Any]] = {}  # Keeping each object keeps its id from being reused.
            self._top = self._value(root)

    def hashes(self) -> dict[str, str]:
        """Return a hash for each of the user's modules. Tether's own functions have none, so an upgrade is no edit."""
        home = plain_module_name(self.home)
        parts = {**self._parts, home: [self._top, *self._parts[home]]} if any(self._parts.values()) else {}
        texts = {module: hide_values(json.dumps(part)) for module, part in sorted(parts.items())}
        return {module: hashlib.sha256(text.encode()).hexdigest()[:12] for module, text in texts.items()}

    def summary(self, columns: Sequence[str]) -> tuple[dict[str, str], list[str]]:
        """Return the hashes and the columns that the code reads.

        Code that uses **kwargs and names none may read all.
        """
        named = [column for column in columns if column in self.words]
        unknown = any(map(syntax.uses_keywords, (function.__code__ for function in self.functions)))
        return self.hashes(), named or (list(columns) if unknown else [])

    def _is_own(self, module: str | None, file: str | None = None) -> bool:
        """Say whether a module is the user's code. An installed package is theirs only if `root` comes from it."""
        package = (module or "").partition(".")[0]
        if package in TETHER_PACKAGES or package in sys.builtin_module_names:
            return False
        path = file or getattr(sys.modules.get(module or ""), "__file__", None) or ""
        if {"site-packages", "dist-packages"} & set(Path(path).parts):
            return package == self.home.partition(".")[0]
        return not path.startswith(STANDARD_LIBRARY)

    def _value(self, value: Any) -> Any:
        """Describe a value as JSON, with nothing in it that depends on the process or on where the files lie."""
        if isinstance(value, Enum):
            return [value.name, self._value(value.value)]
        if isinstance(value, str | PurePath):
            self.words.add(text := str(value))
            is_path = text.startswith("/") and os.path.isdir("/" + text.split("/")[1])
            return self._environment.get(text) or (os.path.basename(text) if is_path else text)
        if isinstance(value, float) and abs(value - time.time()) < WEEK_SECONDS:
            return "the clock"
        if value is None or isinstance(value, CONSTANTS):
            return hex(value) if type(value) is int else str(value)
        if id(value) in self._open or len(self._open) > MAX_DEPTH:
            return "again"
        # Data that is reached by many paths is described once, since the paths can be exponentially many.
        if not isinstance(value, tuple | frozenset | FunctionType | type | ModuleType):
            if id(value) in self._described:
                return f"as item {self._described[id(value)][0]}"
            self._described[id(value)] = len(self._described), value
        self._open.append(id(value))
        try:
            return self._object(value)
        finally:
            self._open.pop()

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if kind in (dict, list, tuple) and len(value) > MANY_ITEMS:
            with suppress(TypeError, ValueError):  # Plain data is much quicker to hash as a whole.
                return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
        if kind.__name__ == "DictConfig":  # A config may also hold the seed or the folder.
            return [[key, self._value(value[key])] for key in value if key in self.words and key in value]
        if isinstance(value, dict | MappingProxyType | UserDict):
            items = [[self._value(key), self._value(item)] for key, item in value.items()]
            return [sorted(items, key=repr), self._value(kind)]
        if isinstance(value, CONTAINERS):
            items = [self._value(item) for item in value]
            return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
        if isinstance(value, re.Pattern):
            return [str(value.pattern), value.flags]
        if isinstance(value, partial):
            return self._value([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return self._value([value.__func__, value.__self__])
        if isinstance(value, BuiltinFunctionType):
            return [value.__name__, self._value(value.__self__)]
        if isinstance(value, staticmethod | classmethod | property | cached_property):
            return self._value([getattr(value, name, None) for name in ("__func__", "func", "fget", "fset")])
        if isinstance(value, FunctionType | type | ModuleType):
            return self._definition(value)
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            big = value.size > MANY_ITEMS and not value.dtype.hasobject
            return hashlib.sha256(value.tobytes()).hexdigest() if big else self._value(value.tolist())
        if kind.__module__.startswith("pandas") and hasattr(value, "to_csv"):
            return hashlib.sha256(value.to_csv().encode()).hexdigest()
        if self._is_own(kind.__module__) or is_dataclass(kind) or kind.__name__.endswith("Namespace"):
            return [self._value(kind), self._attributes(value)]
        if kind.__name__ not in STATELESS and kind.__module__ not in ("typing", "types", "logging"):
            self.state.append(f"an object of the class {kind.__name__}")
        return [kind.__name__, self._value(getattr(value, "__dict__", {}).get("__wrapped__"))]

    def _attributes(self, instance: Any) -> list[Any]:
        """Describe only the attributes that the code names, since settings may also hold the seed or the folder."""
        made_by = getattr(type(instance).__init__, "__code__", None)
        volatile = (
            set(made_by.co_names) - set(made_by.co_varnames) if made_by and VOLATILE & {*made_by.co_names} else ()
        )
        slots = [name for name, slot in vars(type(instance)).items() if inspect.ismemberdescriptor(slot)]
        own = {name: getattr(instance, name, None) for name in slots} | getattr(instance, "__dict__", {})
        return [
            [
                name,
                None if name in volatile and isinstance(value, str | Number | PurePath) else self._named(name, value),
            ]
            for name, value in sorted(own.items())
            if name in self.words or name == "__wrapped__"
        ]

    def _definition(self, value: Any) -> Any:
        """Describe a function, class or module once, under its own module, and return the name that refers to it."""
        if id(value) in self._seen:
            return self._seen[id(value)]
        is_module, is_function = isinstance(value, ModuleType), isinstance(value, FunctionType)
        module = value.__name__ if is_module else value.__module__
        if is_function:  # functools.wraps gives a library's wrapper the module of the function inside it.
            module = value.__globals__.get("__name__", module)
        own = self._is_own(module, value.__globals__.get("__file__") if is_function else None)
        name = self._seen[id(value)] = plain_module_name(value.__name__)
        if not own:
            self.libraries.add(str(module).partition(".")[0])
            cells = _closure(value).values() if is_function else ()
            inside = [self._value(cell) for cell in cells if isinstance(cell, FunctionType | partial)]
            return [name, *inside]
        part = self._parts[plain_module_name(module or self.home)]
        if is_function:
            part.append([name, self._function(value)])
        else:
            file = getattr(sys.modules.get(module), "__file__", None) or ""
            members = [
                [key, self._named(key, member, file, vars(value))]
                for key, member in sorted(vars(value).items())
                if (key in self.words and not key.startswith("__")) or (not is_module and _is_method(member))
            ]
            part.append([name, members, [] if is_module else self._value(value.__bases__)])
        return name

    def _function(self, function: FunctionType) -> list[Any]:
        """Describe a function by its syntax tree and by the variables and defaults that it uses."""
        code, around = function.__code__, function.__globals__
        self.functions.append(function)
        named = set(re.findall(r"""["'](\w+)["']""", "".join(linecache.getlines(code.co_filename))))
        self._environment |= {os.environ[name]: f"${name}" for name in sorted(named & os.environ.keys())}
        self.changed |= syntax.names_changed(code)
        for part in syntax.nested(code):
            self.words.update(part.co_names, part.co_varnames[: part.co_argcount + part.co_kwonlyargcount])
            self._value([constant for constant in part.co_consts if isinstance(constant, str | tuple | frozenset)])
        cells, used = _closure(function), list[Any]()
        for name, keys in sorted(syntax.names_read(code).items()):
            if name in cells or (name in around and not name.startswith("__")):
                value = cells[name] if name in cells else around[name]
                if keys and type(value) is dict:
                    value = {key: value.get(key) for key in sorted(keys)}
                elif name in self.changed and type(value) is dict:  # The dict may hold settings beside its state.
                    settings = {key: value.get(key) for key in sorted(syntax.keys_only_read(code, name))}
                    used.append([[key, self._value(one)] for key, one in settings.items() if isinstance(one, Number)])
                used.append([name, self._named(name, value, "" if name in cells else code.co_filename, around)])
        given = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
        used += [self._named(name, value) for name, value in [*given, *(function.__kwdefaults__ or {}).items()]]
        for module in syntax.modules_imported(code):
            self._imported(module, around.get("__package__"))
        return [syntax.form(code), used]

    def _named(self, name: str, value: Any, file: str = "", around: Mapping[str, Any] | None = None) -> Any:
        """Describe a variable by its value. State and volatile values count by the statements that set them."""
        if isinstance(value, FunctionType | type | ModuleType):
            return self._value(value)
        if isinstance(value, str) and re.search(CREDENTIAL, name, re.I):
            return None
        statements = syntax.assignments(file, name) if file else []
        is_table = isinstance(value, list | dict | set | deque)
        self.tables += [name] * (value is not None and not isinstance(value, (str, frozenset, re.Pattern, *CONSTANTS)))
        if name in self.changed or (is_table and not value):
            self.state.append(f"the variable {name}")
        else:
            described = self._value(value)
            if not _is_volatile(file, name, ordered=not isinstance(value, set | frozenset)):
                return described
        if not around or (file, name) in self._followed:
            return syntax.plain(statements)
        self._followed.add((file, name))
        read = {node.id for one in statements for node in ast.walk(one) if isinstance(node, ast.Name)}
        others = sorted(other for other in read & around.keys() if other != name and not other.startswith("__"))
        return [syntax.plain(statements), [self._named(other, around[other], file, around) for other in others]]

    def _imported(self, name: str, package: str | None) -> None:
        """Describe the whole of a module that a function imports as it runs, without importing it."""
        with suppress(ImportError, ValueError):
            name, folders, spec = resolve_name(name, package), None, None
            self.libraries.add(name.partition(".")[0])
            plain = plain_module_name(name)
            if plain != name:  # No search finds the made-up package of a user's folder.
                folders = sys.modules[name.partition(".")[0]].__path__
            for word in plain.split("."):
                if not (spec := PathFinder.find_spec(word, folders)):
                    return
                folders = list(getattr(spec.submodule_search_locations, "_path", spec.submodule_search_locations or []))
            if spec and spec.origin and self._is_own(name, spec.origin):
                self._parts[plain].append(syntax.file_form(spec.origin))
                self.state.append(f"the module {plain}, which it imports as it runs")


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not yet assigned.
            values[name] = cell.cell_contents
    return values


def _is_method(member: Any) -> bool:
    """Say whether a class's member is a method. Those that `dataclass` writes differ between Pythons, and are not."""
    if isinstance(member, FunctionType):
        code = getattr(inspect.unwrap(member), "__code__", None)
        return member.__module__ != "dataclasses" and "__create_fn__" not in (code or member.__code__).co_qualname
    return isinstance(member, staticmethod | classmethod | property | cached_property)


def _is_volatile(file: str, name: str, ordered: bool) -> bool:
    """Say whether the statements that set the variable, or any variable that they read, differ from run to run."""
    waiting, seen, words = [name] if file else [], {name}, set[str]()
    while waiting:
        nodes = [node for statement in syntax.assignments(file, waiting.pop()) for node in ast.walk(statement)]
        names = {node.id for node in nodes if isinstance(node, ast.Name)} - seen
        words |= names | {node.attr if isinstance(node, ast.Attribute) else type(node).__name__ for node in nodes}
        waiting += names
        seen |= names
    return bool(words & VOLATILE or (ordered and words & UNORDERED and "sorted" not in words))
