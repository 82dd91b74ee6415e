"""The verifier of code tasks: a completion is correct if its Python program passes the row's unit tests."""

import ast
import re
import signal
import warnings
from collections.abc import Mapping
from typing import Any

from rewards.errors import OutOfTime, UserError
from rewards.tasks.sandbox import run_tests

SECONDS = 5  # A program gets this many CPU seconds if it is not graded in a worker, which has its own limit.
BLOCK = re.compile(r"^( *)[^`\n]*```([^`\n]*)\n(.*?)```[ \t\r]*$", re.MULTILINE | re.DOTALL)
DEFINITION = re.compile(r"^(?:def|class)\s+(\w+)", re.MULTILINE)
DECLARATIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


class UnitTests:
    def prepare(self) -> None:
        """Refuse to grade unless a right program passes in the sandbox."""
        if not run_tests("def double(n): return 2 * n", "assert double(2) == 4", [], SECONDS):
            raise UserError("the sandbox started, but a correct program did not pass in it; see docs/code.md")

    def answer(self, completion: str, mode: str = "") -> str | None:
        """Find the program: the last Python block that defines something, or a whole reply that has no block."""
        reply = completion.rpartition("</think>")[2].partition("<think>")[0]
        blocks = [
            re.sub(rf"(?m)^{indent}", "", code)
            for indent, language, code in BLOCK.findall(reply)
            if language.strip().lower() in ("", "py", "python", "python3")
        ]
        defining = [code for code in blocks or [reply] if DEFINITION.search(code)]
        return next(reversed(defining or blocks), "").strip() or None

    def __call__(self, completion: str, **columns: Any) -> bool:
        tests = "\n".join([*_setup(columns), *read_tests(columns)])
        if (program := self.answer(completion)) is None:
            return False
        # A worker's timer holds `reward.timeout`, and does not count the time of the programs that the worker starts.
        timer = signal.getitimer(signal.ITIMER_PROF)[0]
        asked_for = DEFINITION.findall(str(columns.get("code") or ""))
        passed = run_tests(program, tests, asked_for, max(round(timer), 1) if timer else SECONDS)
        if passed is None and timer:
            raise OutOfTime
        return bool(passed)


def read_tests(columns: Mapping[str, Any]) -> list[str]:
    """Return a row's tests. Tests that could not fail, or could not pass, are an error."""
    tests = _pieces(columns, "test_list" if "test_list" in columns else "tests")
    try:
        with warnings.catch_warnings(action="ignore"):  # Tests often have escapes such as "\d".
            ast.parse("\n".join(_setup(columns)))
            statements = ast.parse("\n".join(tests)).body
    except (SyntaxError, ValueError) as error:
        raise UserError(f"the tests are not valid Python ({error}); correct them") from None
    nodes = [node for statement in statements for node in ast.walk(statement)]
    calls = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    if {"unittest.main", "pytest.main"} & set(calls):
        raise UserError("the tests cannot use unittest.main or pytest.main; write `assert f(1) == 2` and the like")
    for node in nodes:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare):
            raise UserError(f"the tests have `{ast.unparse(node):.60}`, which cannot fail; put `assert` before it")
    checks = any(isinstance(node, ast.Assert | ast.Raise) for node in nodes)
    checks |= any(name.rpartition(".")[2].startswith("assert") for name in calls)
    outermost = [node for one in statements if not isinstance(one, DECLARATIONS) for node in ast.walk(one)]
    if not (checks and any(isinstance(node, ast.Assert | ast.Call) for node in outermost)):
        raise UserError("there are no tests to run; put statements such as `assert f(1) == 2` in the column `tests`")
    return tests


def _setup(columns: Mapping[str, Any]) -> list[str]:
    return [*_pieces(columns, "test_imports"), *_pieces(columns, "test_setup_code")]


def _pieces(columns: Mapping[str, Any], name: str) -> list[str]:
    cell = columns.get(name) or []
    pieces = [cell] if isinstance(cell, str) else cell
    if not (isinstance(pieces, list | tuple) and all(isinstance(piece, str) for piece in pieces)):
        raise UserError(f"`{name}` must be Python code or a list of statements, not {cell!r:.40}; correct it")
    return list(pieces)


unit_tests = UnitTests()
