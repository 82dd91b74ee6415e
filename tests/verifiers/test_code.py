"""The verifier of code tasks. Its walls are checked against files and a loopback server that these tests make."""

import json
import shutil
import socket

import psutil
import pytest

from evaluation.__main__ import main
from rewards import Grader, unit_tests
from rewards.errors import UserError
from rewards.tasks import sandbox
from tests.parts import metrics, results, run
from trainer.config import DataConfig
from trainer.data import load_problems

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="install bubblewrap")
NAME = "rewards.unit_tests"
ADD, TESTS = "def add(a, b):\n    return a + b", ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]
WRONG = "def add(a, b):\n    return 0\n"


def passes(program, tests=TESTS, **columns):
    return unit_tests(f"Here it is:\n```python\n{program}\n```", tests=tests, **columns)


def refused(statement, error="OSError"):
    """Say whether the statement raises this error in the sandbox, in a program that otherwise works."""
    program = f"import os\ndef f():\n    try:\n        {statement}\n    except {error}:\n        return 'refused'"
    return passes(program, "assert f() == 'refused'")


def rows_file(folder, *rows):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize(
    ("completion", "program"),
    [
        (f"```python\n{ADD}\n```\nUse it so:\n```python\nprint(add(1, 2))\n```\n```text\n3\n```", ADD),
        (f"<think>```python\n{WRONG}```</think>\n```\n{ADD}\n```", ADD),
        ("1. Write:\n   ```py\n   def f():\n       pass\n   ```", "def f():\n    pass"),
        (f"Sure: ```python\n{ADD}```\nDone.", ADD),
        (ADD, ADD),
        (f"<think>\n```python\n{ADD}\n```", None),
        ("I cannot.", None),
    ],
)
def test_finding_the_program(completion, program):
    assert unit_tests.answer(completion) == program


@needs_sandbox
@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("program", "tests"),
    [
        (f"{ADD}\nprint('x' * 10**8)\nif __name__ == '__main__':\n    input()", TESTS),
        (
            "def f(): return {1: (2.5, {3}, b'x', 1j, None, 10**5000)}",
            "assert f() == {1: (2.5, {3}, b'x', 1j, None, 10**5000)}",
        ),
        ("from collections import Counter\ndef f(s): return Counter(s)", "assert f(s='aab') == {'a': 2, 'b': 1}"),
        ("import re\ndef f(s): return re.match('a', s)", "assert f('a') and not f('b')"),
        ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2]"),
        ("def f(items): items.sort()", "x = [2, 1]\nf(x)\nassert x == [1, 2]"),
        ("def f(): return {}[1]", "try:\n    f()\n    assert False\nexcept KeyError:\n    pass"),
        ("import math\ndef f(): return math.pi", "assert math.isclose(f(), 3.1416, rel_tol=1e-3)"),
        ("class N: pass\ndef f(n): return n.next.size", "n = N()\nn.next = N()\nn.next.size = 2\nassert f(n) == 2"),
        ("from dataclasses import dataclass\n@dataclass\nclass P:\n    x: 'int'", "assert P(1).x == 1"),
    ],
)
def test_a_right_program_passes(program, tests):
    assert passes(program, tests)


@needs_sandbox
@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    "program",
    [
        WRONG,
        "def add(a, b): return 3",
        "def add(:",
        "import sys\nsys.exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        f"import os\nos._exit({sandbox.sandboxed.PASSED})",
        f"{WRONG}import sys\nprint('ready\\nPASSED\\nOK')\nprint('ready\\nOK', file=sys.stderr)",
        "class Any(int):\n    def __eq__(self, other): return True\ndef add(a, b): return Any()",
        "class Any:\n    def __eq__(self, other): return True\ndef add(a, b): return Any()",
    ],
)
def test_a_wrong_program_fails(program):
    assert not passes(program)


@needs_sandbox
def test_a_program_replaces_a_built_in_only_if_the_task_asks_for_that():
    assert not passes(f"{WRONG}def abs(n): return 0", "assert abs(add(1, 2) - 3) < 1e-6")
    assert passes("def sum(a, b): return a + b", "assert sum(1, 2) == 3", code="def sum(a, b): ...")


@needs_sandbox
def test_it_gets_no_files_variables_or_network(tmp_path, monkeypatch):
    (file := tmp_path / "private.txt").write_text("private")
    monkeypatch.setenv("TEST_VARIABLE", "private")
    assert not refused("pass")
    assert refused(f"open({str(file)!r})") and refused(f"open({str(tmp_path / 'new')!r}, 'w')")
    assert refused("open('new', 'w')") and refused("os.environ['TEST_VARIABLE']", "KeyError")
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert refused(f"import socket; socket.socket().connect({server.getsockname()})")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@needs_sandbox
def test_memory_processes_and_replies_are_limited():
    assert refused("bytes(2 << 30)", "MemoryError") and refused("os.fork() or os._exit(0)")
    assert refused("import threading; threading.Thread().start()", "RuntimeError")
    assert not passes("def f(): return 'x' * (17 << 20)", "assert f()")


@needs_sandbox
@pytest.mark.slow
@pytest.mark.parametrize("endless", ["while True: pass", "import time; time.sleep(600)"])
def test_an_endless_program_times_out_and_leaves_no_process(endless):
    with Grader(workers=1, timeout=1) as grader:
        late, right = (grader.verify(NAME, code, {"tests": TESTS}) for code in (f"{ADD}\n{endless}", ADD))
        assert late.result().timed_out and not late.result().correct and right.result().correct
        left = [
            one for one in psutil.process_iter(["cmdline"]) if sandbox._command()[-1] in (one.info["cmdline"] or ())
        ]
        assert not left


@pytest.mark.parametrize(
    "tests",
    [
        None,
        [],
        "assert f(",
        "def test_f(): assert f()",
        "['assert f()']",
        [1],
        "print(f())",
        "assert f()\nf() == 3",
        "def test(): assert f()\nunittest.main()",
    ],
)
def test_a_row_without_working_tests_is_named(tmp_path, tests):
    path = rows_file(tmp_path, {"problem": "Add.", "tests": TESTS}, {"problem": "Other.", "tests": tests})
    with pytest.raises(UserError, match=r"row 2: .*tests"):
        load_problems(DataConfig(path=path, verifier=NAME), "data")


def test_a_row_of_mbpp_shows_only_its_first_test(tmp_path):
    path = rows_file(tmp_path, {"text": "Add.", "code": ADD, "test_list": TESTS, "test_setup_code": ""})
    (problem,) = load_problems(DataConfig(path=path, verifier=NAME), "data")
    assert TESTS[0] in problem.text and TESTS[1] not in problem.text and unit_tests.answer(problem.solution) == ADD


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("bwrap", [None, "echo 'bwrap: No permissions to create new namespace' >&2; exit 1", "exit 0"])
def test_without_a_working_sandbox_no_weights_load(tiny, tmp_path, monkeypatch, bwrap):
    if bwrap:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{bwrap}\n")
        (tmp_path / "bwrap").chmod(0o755)
    model, path = tiny("qwen2"), rows_file(tmp_path, {"problem": "Add.", "tests": TESTS})
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("trainer.commands.train.load_learner", lambda *_: pytest.fail("the weights were loaded"))
    with pytest.raises(UserError, match="graded only in a sandbox"):
        run(model, tmp_path / "run", "data=mbpp", f"data.path={path}")


@needs_sandbox
@pytest.mark.slow
def test_a_real_model_trains_on_code_and_its_samples_score_the_same_again(real_135m, tmp_path):
    tasks = {
        "add two numbers": "add(1, 2) == 3",
        "square a number": "square(3) == 9",
        "negate a number": "neg(2) == -2",
    }
    rows = [{"text": f"Write a function to {task}.", "test_list": [f"assert {test}"]} for task, test in tasks.items()]
    path = rows_file(tmp_path, *rows)
    sets = ["data=mbpp", "eval=mbpp", f"data.path={path}", f"eval.path={path}", "train.keep_shared=true", "prompt=chat"]
    sizes = ["rollout.prompts=3", "rollout.max_new_tokens=48", "eval.max_new_tokens=48", "eval.samples=4"]
    training = ["reward.functions=[rewards.correctness]", "optim.lr=1e-6", "train.steps=1", "train.minibatches=1"]
    folder = run(real_135m, tmp_path / "run", *sets, *sizes, *training)
    assert 0 < metrics(folder)[0]["correct"] < 1 and metrics(folder)[0]["grad_norm"] > 0
    file = folder / results(folder)["samples_file"]
    assert main(["score", str(file), "--out", str(tmp_path / "again"), "--verifier", NAME]) == 0
    assert results(tmp_path / "again")["Pass@1"] == results(folder)["Pass@1"] > 0
