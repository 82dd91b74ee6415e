"""What counts as an edit to a user's code, and what does not."""

import importlib
import itertools
import subprocess
import sys
from argparse import Namespace
from functools import partial

import numpy as np
import pytest

import rewards
from rewards.user_code.reach import Reach
from trainer.methods import GRPO

MINE = '''
import functools, os, re, time
from dataclasses import dataclass
import my_helper

BONUS = 1
WEIGHTS = {"short": 0.5, "long": 2.0}
DIGITS = re.compile("[0-9]+")
URL = os.environ.get("JUDGE_URL", "none") + "/v1"
STARTED = time.time()
SEEN = []
UNUSED = 3
pair = (lambda x: x + 10, lambda x: x + 20)[0]

@functools.cache
def cached(text):
    return len(text) * 4

@dataclass
class Judge:
    strictness: int = 5
    def __post_init__(self):
        self.calls = 0
    def __call__(self, text):
        self.calls += 1
        return self.strictness * self.margin
    @property
    def margin(self):
        return 6

judge = Judge(7)

def score(completions, floor=-8):
    """Score them."""
    import my_late
    SEEN.append((URL, STARTED))
    return [BONUS + WEIGHTS[k] + my_helper.scale(c) + cached(c) + judge(c) + pair(0) + bool(DIGITS.match(c))
            for c in completions for k in WEIGHTS]

def unrelated():
    return 9
'''
FILES = {"my_code": MINE, "my_helper": "def scale(x):\n    return 11\n", "my_late": "LIMIT = 12\n"}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Each version is imported afresh, and from another folder."""
    numbers = itertools.count()

    def load(old="", new=""):
        assert not old or sum(text.count(old) for text in FILES.values()) == 1
        (folder := tmp_path / str(next(numbers))).mkdir()
        for name, text in FILES.items():
            (folder / f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("JUDGE_URL", str(folder))
        return importlib.import_module("my_code").score

    yield load
    for name in FILES:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new", "module"),
    [
        ("[BONUS +", "[-100 +", "my_code"),
        ("BONUS = 1", "BONUS = -100", "my_code"),
        ('"long": 2.0', '"long": 2.5', "my_code"),
        ("[0-9]+", "[0-8]+", "my_code"),
        ("x + 10", "x + 11", "my_code"),
        ("* 4", "* 5", "my_code"),
        ("return 6", "return 7", "my_code"),
        ("Judge(7)", "Judge(8)", "my_code"),
        ("floor=-8", "floor=-9", "my_code"),
        ('"/v1"', '"/v2"', "my_code"),
        ("return 11", "return 12", "my_helper"),
        ("LIMIT = 12", "LIMIT = 13", "my_late"),
        ("BONUS = 1", "# A comment.\n\n\nBONUS = (\n    0x1  # Another.\n)", None),
        ("Score them.", "Give a score.\n\n    At length.", None),
        ("\n            for c in", " for c in", None),
        ('"short": 0.5', "'short' : .50", None),
        ("LIMIT = 12", "LIMIT=12  # A comment.", None),
        ("x + 20", "x + 21", None),
        ("UNUSED = 3", "UNUSED = 4", None),
        ("return 9", "return 10", None),
    ],
)
def test_an_edit_changes_the_hash_of_its_module_alone(load, old, new, module):
    before, after = Reach(load()).hashes(), Reach(load(old, new)).hashes()
    assert [name for name in FILES if before[name] != after[name]] == ([module] if module else [])


def test_running_the_code_is_no_edit(load):
    before = Reach(score := load()).hashes()
    score(["a", "1"])
    assert Reach(score).hashes() == before


def test_captured_data_counts_as_far_as_it_is_read():
    def hashes(table=None, seed=0, scale=1, array=(1, 2), api_key="a"):
        options, keys, numbers = Namespace(seed=seed, scale=scale), {"seed": seed, "scale": scale}, np.array(array)
        table = table or {"a": [1, {2}]}
        return Reach(lambda text: (table.get(text), options.scale, keys["scale"], numbers, api_key)).hashes()

    assert hashes() == hashes(seed=1) == hashes(api_key="b")
    changed = [hashes(), hashes(table={"a": [1, {3}]}), hashes(scale=2), hashes(array=(1, 3))]
    assert len(set(map(str, changed))) == 4
    assert hashes(table=dict.fromkeys(range(2000), 1)) != hashes(table=dict.fromkeys(range(2000), 2))
    assert Reach(partial(hashes, {"a": 1})).hashes() != Reach(partial(hashes, {"a": 2})).hashes()


def test_tethers_own_code_has_no_hash_so_that_an_upgrade_resumes():
    assert not any(Reach(root).hashes() for root in (rewards.correctness, rewards.countdown, GRPO, GRPO()))


def test_code_without_a_source_has_the_same_hash_in_every_process():
    def digest(reward, hash_seed):
        code = f"from rewards.user_code.reach import Reach\nS = {{'a', 'b', 'c'}}\nprint(Reach({reward}).hashes())"
        command = [sys.executable, "-c", code]
        return subprocess.check_output(command, env={"PYTHONHASHSEED": hash_seed, "PYTHONPATH": ":".join(sys.path)})

    same = "lambda x: [y in S or y in {'d', 'e', 'f'} for y in x] + [1]"
    assert digest(same, "1") == digest(same, "2") != digest(same.replace("[1]", "[2]"), "1")


def test_the_columns_that_a_function_reads():
    def read(function):
        return Reach(function).summary(["level", "note"])[1]

    assert read(lambda completions, level, **_: 0) == read(lambda **row: row["level"]) == ["level"]
    assert read(lambda completions, **_: 0) == []
    assert read(lambda **row: len(row)) == ["level", "note"]
