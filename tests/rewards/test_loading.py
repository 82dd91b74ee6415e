"""Users' code that is named by its file, even where the file has the name of one of Tether's packages."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import rewards
from rewards import Grader, RewardMix
from rewards.errors import UserError
from rewards.user_code.loading import resolve
from rewards.user_code.reach import Reach
from trainer.config import RolloutConfig
from trainer.envs.calls import Call
from trainer.envs.session import load_world

MINE = """
from rewards import last_boxed
import loading_neighbour

def mine(completions):
    return [loading_neighbour.SCORE for _ in completions]

def check(completion, gold):
    return last_boxed(completion) == gold

def broken(completions):
    raise KeyError("oh")

def late(completions):
    from . import evaluation
    return [evaluation.LIMIT]
"""
WORLD = '''
import os

def pid() -> int:
    """Name the process."""
    return os.getpid()

class Game:
    def reset(self): return "go"
    def step(self, reply): ...
'''
BATCH = {"prompts": ["p"], "completions": ["c"], "correct": [True], "row_names": ["row 1"], "columns": {}}


def write(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tmp_path, {"rewards.py": MINE, "loading_neighbour.py": "SCORE = 0.5\ndef score(): ..."})
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("loading_")]:
        del sys.modules[name]


def test_a_users_rewards_file_works_beside_tethers_package():
    totals, parts = RewardMix(["rewards.py:mine", "rewards.correctness"])(**BATCH)
    assert (totals, parts) == ([1.5], {"mine": [0.5], "correctness": [1.0]})
    assert sys.modules["rewards"] is rewards


def test_a_file_is_imported_once_however_it_is_named(folder):
    assert resolve("rewards.py:mine") is resolve(f"{folder}/rewards.py:mine") is resolve("./rewards.py:mine")
    neighbour = resolve("rewards.py:mine").__globals__["loading_neighbour"]
    assert resolve("loading_neighbour.py:score") is resolve("loading_neighbour.score") is neighbour.score


def test_a_file_is_looked_for_in_the_working_folder_and_then_on_the_path(folder):
    write(folder / "conf", {"rewards.py": "", "evaluation.py": "def f(): return 3"})
    sys.path.append(str(folder / "conf"))
    assert resolve("evaluation.py:f")() == 3 and resolve("rewards.py:mine")(["c"]) == [0.5]


def test_files_of_one_name_stay_apart_and_find_their_own_neighbours(folder):
    for part in "ab":
        text = f"from loading_{part} import NAME\nclass Thing:\n    name = NAME"
        write(folder / part / "dir", {"evaluation.py": text, f"loading_{part}.py": f"NAME = {part!r}"})
    assert [resolve(f"{part}/dir/evaluation.py:Thing", classes=True).name for part in "ab"] == ["a", "b"]


@pytest.mark.parametrize("package", ["loading_package", "trainer"])
def test_a_file_in_a_package_may_use_relative_imports(folder, package):
    write(folder / package, {"__init__.py": "", "one.py": "from .two import f", "two.py": "def f(): return 2"})
    assert resolve(f"{package}/one.py:f")() == 2


def test_a_verifier_in_a_file_runs_in_workers_by_name_and_as_an_object():
    with Grader(verifiers={"given": resolve("rewards.py:check")}) as grader:
        verdicts = [grader.verify(name, r"\boxed{7}", {"gold": "7"}) for name in ("rewards.py:check", "given")]
        assert [verdict.result().correct for verdict in verdicts] == [True, True]


@pytest.mark.skipif(sys.platform != "linux", reason="tools run in workers only on Linux")
def test_a_tool_and_an_environment_may_be_in_a_file(folder):
    write(folder, {"evaluation.py": WORLD})
    world = load_world(RolloutConfig(tools=["evaluation.py:pid"], env="evaluation.py:Game"), {})
    world.tools.start_workers([world.make_env], 20)
    reply, fault = world.tools.answer(Call("pid"), 20, world.sentinel)
    assert fault is None and int(reply) != os.getpid()
    assert world.make_env().reset() == "go"


def test_hashes_follow_the_code_and_not_its_folder(folder):
    def hashes(place: str, text: str, limit: int, name: str) -> dict[str, str]:
        write(folder / place, {"rewards.py": text, "evaluation.py": f"LIMIT = {limit}"})
        return Reach(resolve(f"{place}/rewards.py:{name}")).hashes()

    first = hashes("a", MINE, 1, "mine")
    assert set(first) == {"rewards", "loading_neighbour"}
    assert hashes("b", MINE, 1, "mine") == first != hashes("c", MINE.replace(".SCORE", ".SCORE * 2"), 1, "mine")
    assert hashes("a", MINE, 1, "late") == hashes("b", MINE, 1, "late") != hashes("d", MINE, 2, "late")


def test_a_fault_is_blamed_on_its_file_and_line(folder):
    with pytest.raises(UserError, match=r"rewards.py:broken failed on row 1: KeyError: 'oh' \(rewards.py, line 12\)"):
        RewardMix(["rewards.py:broken"])(**BATCH)
    write(folder, {"evaluation.py": "\n1 / 0"})
    with pytest.raises(UserError, match=r"cannot import evaluation.py .* \(evaluation.py, line 2\)"):
        resolve("evaluation.py:f")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.py:mine", "there is no file absent.py .* give its path from"),
        ("rewards.py:mien", "rewards.py has no 'mien'; check the spelling"),
        ("rewards.py", "a file and a name such as rewards.py:mine"),
        ("rewards:mine", "a file and a name such as rewards.py:mine"),
        ("rewards.mine", "write rewards.py:mine"),
    ],
)
def test_a_bad_name_gets_the_key_and_the_remedy(name, message):
    with pytest.raises(UserError, match=f"^rollout.tools: .*{message}"):
        resolve(name, "rollout.tools")


def test_a_users_file_does_not_shadow_a_package_that_is_imported_later(folder):
    """As under an editable install, Tether's own folder is not on the path."""
    write(folder, {"evaluation.py": "def f(): ..."})
    root = Path(rewards.__file__).parents[1]
    program = (
        "import sys; from rewards.user_code.loading import resolve; sys.path.remove(sys.argv[1]);"
        "resolve('evaluation.py:f'); import evaluation; print(evaluation.__file__)"
    )
    command = [sys.executable, "-P", "-c", program, str(root)]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(root)}, text=True)
    assert Path(printed.strip()) == root / "evaluation" / "__init__.py"
