"""The names that stand for Python objects in a run's config. Resumes and comparisons tell objects apart by them.

An object that can be imported has the name that the command line would use. Any other name ends in # and a hash.
"""

import dis
import hashlib
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import fields, replace
from datetime import date
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import rewards
from rewards.user_code.syntax import nested
from trainer import methods
from trainer.config import IN_MEMORY

SCALARS = (type(None), bool, int, float, str)


def rows_name(rows: Iterable[dict[str, Any]]) -> str:
    """Name rows by a hash of every column, since a reward function may read any of them."""
    digest = hashlib.sha256()
    for row in rows:
        cells = sorted((column, _plain(cell)) for column, cell in row.items() if cell is not None)
        digest.update(json.dumps(cells).encode())
    return IN_MEMORY + digest.hexdigest()[:8]


def method_section(method: Any) -> dict[str, Any]:
    """Give the method's `_target_` and arguments, as a file in `conf/method/` would hold them."""
    kind, arguments = type(method), _arguments(method)
    if getattr(methods, kind.__name__, None) is not kind:
        return {"_target_": f"{kind.__module__}.{kind.__name__}", **arguments}
    for field in fields(method):
        if field.default is None and replace(method, **{field.name: None}) == method:
            arguments[field.name] = None  # The method filled this value in itself, and its preset says null.
    return {"_target_": f"{methods.__name__}.{kind.__name__}", **arguments}


def function_name(function: Callable[..., Any]) -> tuple[str, str]:
    """Give a dotted path, whose last part names the function's metric, and a hash if the path cannot be imported."""
    inner = function
    while isinstance(inner, partial):
        inner = inner.func
    name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    module = getattr(inner, "__module__", None) or "__main__"
    is_closure = "<locals>" in getattr(function, "__qualname__", "")
    for home in (rewards.__name__, module):
        if not is_closure and getattr(sys.modules.get(home), name, None) is function:
            return f"{home}.{name}", ""
    digest = hashlib.sha256(json.dumps(_identity(function, seen=())).encode()).hexdigest()[:8]
    return f"{module}.{name.strip('<>').replace('.', '_')}", f"#{digest}"


def _identity(value: Any, seen: tuple[int, ...]) -> Any:
    """Give what sets a callable apart from others of its name. Only a lambda's code counts, as it has no name."""
    if id(value) in seen:  # The value refers to itself.
        return None
    seen = (*seen, id(value))
    if isinstance(value, partial):
        keywords = {name: _identity(item, seen) for name, item in sorted(value.keywords.items())}
        return [_identity(value.func, seen), [_identity(item, seen) for item in value.args], keywords]
    if inspect.ismethod(value):
        return [value.__name__, _arguments(value.__self__)]
    if not isinstance(value, FunctionType):
        return [type(value).__name__, _arguments(value)] if callable(value) else _plain(value)
    is_lambda = value.__code__.co_name == "<lambda>"
    captured = {name: _identity(item, seen) for name, item in sorted(_captured(value, is_lambda).items())}
    return [_code(value.__code__) if is_lambda else value.__qualname__, captured]


def _captured(function: FunctionType, globals_too: bool) -> dict[str, Any]:
    """Give the settings that a function captures. Lists, dicts and counters are left out, as a run changes them."""
    instructions = [item for code in nested(function.__code__) for item in dis.get_instructions(code)]
    values = {f"default {index}": item for index, item in enumerate(function.__defaults__ or ())}
    values |= function.__kwdefaults__ or {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has not been assigned yet.
            values[name] = cell.cell_contents
    if globals_too:
        read = {item.argval for item in instructions if item.opname == "LOAD_GLOBAL"}
        values |= {name: function.__globals__[name] for name in read & function.__globals__.keys()}
    assigned = {item.argval for item in instructions if item.opname == "STORE_DEREF"}
    return {name: item for name, item in values.items() if name not in assigned and _is_setting(item)}


def _is_setting(value: Any) -> bool:
    is_numpy_number = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return is_numpy_number or isinstance(value, (*SCALARS, tuple, frozenset, re.Pattern, FunctionType, partial))


def _code(code: CodeType) -> list[Any]:
    """Describe code without its file and line, which change with every run of a notebook's cell."""
    return [[part.co_code.hex(), part.co_names, part.co_varnames, _plain(part.co_consts)] for part in nested(code)]


def _arguments(instance: object) -> dict[str, Any]:
    """Give the constructor's arguments that the instance keeps under their own names."""
    try:
        names = inspect.signature(type(instance)).parameters
    except (TypeError, ValueError):
        return {}
    return {name: _plain(getattr(instance, name)) for name in names if hasattr(instance, name)}


def _plain(value: Any) -> Any:
    """Give a value that YAML can hold. An unknown object gives its name or type, as its repr may hold an address."""
    if type(value) in SCALARS:
        return value
    if hasattr(value, "tolist") and not isinstance(value, type):
        return _plain(value.tolist())
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, re.Pattern):
        return [str(value.pattern), value.flags]
    if isinstance(value, Number | str | PurePath | Enum | date):
        return str(value)
    return f"<{getattr(value, '__qualname__', type(value).__name__)}>"
