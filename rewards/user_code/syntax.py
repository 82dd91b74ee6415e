"""Read a function's code: its form without comments or layout, the names that it reads, and those that it changes."""

import ast
import dis
import inspect
import linecache
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
ALIAS = "*"
MAKERS = ("BUILD_", "LIST_EXTEND", "SET_UPDATE")  # These instructions end a literal list, set or dict.
MUTATORS = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear", "sort", "reverse"),
    *("add", "discard", "update", "setdefault", "subtract", "move_to_end", "rotate", "extendleft", "fill", "put"),
    *("difference_update", "intersection_update", "symmetric_difference_update", "resize", "__setitem__"),
}


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@cache
def form(code: CodeType) -> Any:
    """Return the function's syntax tree, which is the same under every Python, or its bytecode if it has no source."""
    tree, compiled = _parsed(code.co_filename)
    if code not in compiled:  # The file may also have been edited since it was imported.
        return [
            [item.opname, sorted(map(repr, item.argval)) if isinstance(item.argval, frozenset) else item.argrepr]
            for part in nested(code)
            for item in dis.get_instructions(part)
            if item.opname not in ("NOP", "EXTENDED_ARG") and not isinstance(item.argval, CodeType)
        ]
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, FUNCTIONS)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(one.lineno for one in [node, *getattr(node, "decorator_list", ())]) == code.co_firstlineno
    ]
    # Of several lambdas on a line, this is the innermost one that holds all of the instructions.
    places = [(line, column) for line, _, column, end in code.co_positions() if line and column and end]
    holding = [node for node in found if isinstance(node, ast.Lambda) and _holds(node.body, places)]
    return plain(holding[-1:] or found)


def file_form(file: str) -> Any:
    return plain(_parsed(file)[0])


def plain(node: Any) -> Any:
    """Turn a syntax tree into lists, without docstrings, positions, or the empty fields that newer Pythons add."""
    if isinstance(node, list):
        bare = [isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant) for item in node]
        return [plain(item) for item, is_bare in zip(node, bare, strict=True) if not is_bare]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(name, value) for name, value in ast.iter_fields(node) if name != "kind" and value not in (None, [])]
    return [type(node).__name__, *([name, plain(value)] for name, value in fields)]


def assignments(file: str, name: str) -> list[ast.AST]:
    """Find the statements outside the file's functions that assign to `name`."""

    def search(node: ast.AST) -> Iterator[ast.AST]:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            if any(isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store) for n in ast.walk(node)):
                yield node
        elif not isinstance(node, (*FUNCTIONS, ast.expr)):
            for child in ast.iter_child_nodes(node):
                yield from search(child)

    return list(search(_parsed(file)[0]))


def names_read(code: CodeType) -> dict[str, set[str] | None]:
    """Find the names that the code takes from outside. A name that is only read as `name["key"]` maps to its keys."""
    found: dict[str, set[str] | None] = {}
    for part in nested(code):
        items = list(dis.get_instructions(part))
        for index, item in enumerate(items):
            if item.opname in LOADS and (item.opname != "LOAD_DEREF" or item.argval in code.co_freevars):
                key, keys = _key_read(items[index + 1 : index + 3]), found.get(item.argval, set())
                found[item.argval] = keys | {key} if key and keys is not None else None
    return found


def keys_only_read(code: CodeType, name: str) -> set[str]:
    """Find the keys that the code reads as `name["key"]`, and mentions in no other way."""
    read: Counter[str | None] = Counter()
    for part in nested(code):
        items = list(dis.get_instructions(part))
        for index, item in enumerate(items):
            if item.opname in LOADS and item.argval == name:
                read[_key_read(items[index + 1 : index + 3])] += 1
            elif item.opname == "LOAD_CONST" and isinstance(item.argval, str):
                read[item.argval] -= 1
    return {key for key, balance in read.items() if key and not balance}


def _key_read(following: list[dis.Instruction]) -> str | None:
    """Return the key, if these two instructions read a loaded dict as `["key"]` or `.get("key")`."""
    if len(following) < 2:
        return None
    first, second = following
    key = first if second.opname == "BINARY_SUBSCR" else second if first.argval == "get" else None
    return key.argval if key and key.opname == "LOAD_CONST" and isinstance(key.argval, str) else None


def names_changed(code: CodeType) -> set[str]:
    """Find the variables and attributes that the code assigns to or changes in place, which makes them state.

    ALIAS is among them if the code changes an argument or a local variable that it has not plainly made itself.
    """
    changed: set[str] = set()
    borrowed: set[str] = set()  # These local variables are another name for something, as `a` is after `a = B`.
    for part in nested(code):
        items = list(dis.get_instructions(part))
        stores = [(item.argval, last.opname) for last, item in pairwise(items) if item.opname == "STORE_FAST"]
        fresh = {name for name, _ in stores} - {name for name, maker in stores if not maker.startswith(MAKERS)}
        borrowed |= {f"{ALIAS}{name}" for name, maker in stores if maker in (*LOADS, "LOAD_ATTR", "BINARY_SUBSCR")}
        # In `a.b[c].append(d)`, the instructions for a, b and append start at one place.
        chains: dict[Any, set[str]] = defaultdict(set)
        for item in items:
            kind, name = item.opname, item.argval
            start = item.positions and (item.positions.lineno, item.positions.col_offset)
            is_attribute = kind in ("LOAD_ATTR", "LOAD_METHOD")
            rebinds = kind == "STORE_GLOBAL" or (kind == "STORE_DEREF" and name in part.co_freevars)
            if rebinds or (kind == "STORE_ATTR" and part.co_name not in ("__init__", "__post_init__")):
                changed.add(name)
            elif kind in ("STORE_SUBSCR", "DELETE_SUBSCR") or (is_attribute and name in MUTATORS):
                changed |= chains.get(start, {ALIAS})
            elif kind == "BINARY_SUBSCR":  # Even a list that the code has made may hold something shared.
                chains[start].add(ALIAS)
            elif kind == "BINARY_OP" and item.argrepr.endswith("=") and chains.get(start, set()) & borrowed:
                changed.add(ALIAS)
            elif is_attribute or kind in LOADS:
                chains[start].add(name)
            elif kind.startswith("LOAD_FAST"):
                chains[start].update([] if name in fresh else [ALIAS], {f"{ALIAS}{name}"} & borrowed)
    return changed - borrowed


def uses_keywords(code: CodeType) -> bool:
    """Say whether the function has **kwargs, and reads them."""
    if not code.co_flags & inspect.CO_VARKEYWORDS:
        return False
    name = code.co_varnames[code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)]
    loaded = [item.argval for item in dis.get_instructions(code) if "LOAD_FAST" in item.opname]
    return name in code.co_cellvars or any(name in (one if isinstance(one, tuple) else [one]) for one in loaded)


def modules_imported(code: CodeType) -> list[str]:
    """List the modules that the code imports as it runs. A relative name starts with its dots."""
    found = []
    for part in nested(code):
        items = list(dis.get_instructions(part))
        for level, names, item in zip(items, items[1:], items[2:], strict=False):
            if item.opname == "IMPORT_NAME" and isinstance(level.argval, int):
                module = "." * level.argval + item.argval
                found += [module, *(f"{module.removesuffix('.')}.{name}" for name in names.argval or ())]
    return found


def _holds(node: ast.expr, places: list[tuple[int, int]]) -> bool:
    start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
    return all(start <= place <= end for place in places)


def _parsed(file: str) -> tuple[ast.Module, set[CodeType]]:
    linecache.checkcache(file)
    return _parse("".join(linecache.getlines(file)))  # linecache also holds a notebook's cells.


@lru_cache(maxsize=64)
def _parse(source: str) -> tuple[ast.Module, set[CodeType]]:
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(source), set(nested(compile(source, "", "exec", dont_inherit=True)))
        except (SyntaxError, ValueError):
            return ast.Module([], []), set()
