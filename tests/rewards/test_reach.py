"""Hashes hold still where nothing was edited, and tools with state stay in the trainer's process."""

import os
import subprocess
import sys

import numpy as np
import pytest
from omegaconf import OmegaConf

from rewards.user_code.reach import Reach
from rewards.user_code.secrets import hide_in_reply
from trainer.envs.workers import obstacle

USERS = """
import functools, os, re, time
from pathlib import Path

PRIZE = 1
WORDS = {"hence", "thus", "so", "therefore", "then"}
ORDERED, PATTERN = list(WORDS), re.compile("|".join(WORDS))
NOTES = Path(__file__).parent / "later" / "notes.txt"
BEGUN = time.time_ns()
SETTINGS = {"prize": PRIZE, "host": os.getenv("JUDGE_HOST")}

class Judge:
    def __init__(self, host):
        self.host = host

def host_of_judge():
    return os.environ["JUDGE_HOST"]

def ask(text, host=os.environ["JUDGE_HOST"]):
    return text, host

judge, asking, HOST = Judge(os.environ["JUDGE_HOST"]), functools.partial(ask, host=host_of_judge()), host_of_judge()

def make():
    started, tally = time.time(), {"penalty": 2, "calls": 0}
    def reward(completions):
        tally["calls"] += 1
        return ORDERED, PATTERN, NOTES, BEGUN, SETTINGS, judge.host, asking, HOST, started, tally["penalty"]
    return reward
"""


def test_what_differs_between_processes_is_no_edit_and_hides_none(tmp_path):
    def hashes(number, old="", new=""):
        (tmp_path / "mine.py").write_text(USERS.replace(old, new))
        program = "import mine; from rewards.user_code.reach import Reach; print(Reach(mine.make()).hashes())"
        changed = {"PYTHONHASHSEED": str(number), "JUDGE_HOST": f"host{number}", "PYTHONDONTWRITEBYTECODE": "1"}
        changed["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
        return subprocess.check_output([sys.executable, "-c", program], env=os.environ | changed)

    first = hashes(1)
    (tmp_path / "later").mkdir()
    (tmp_path / "later/notes.txt").touch()
    assert hashes(2) == first
    for edit in (("PRIZE = 1", "PRIZE = -100"), ('"penalty": 2', '"penalty": 3'), ('"thus"', '"since"')):
        assert hashes(1, *edit) != first, edit


@pytest.mark.parametrize("kind", [dict, OmegaConf.create])
def test_only_the_settings_that_are_read_count(kind):
    def hashes(**changes):
        settings = kind({"prize": 1, "seed": 0, "unset": "???"} | changes)
        return Reach(lambda completions: settings.get("prize")).hashes()

    assert hashes() == hashes(seed=1) != hashes(prize=2)


def test_a_tool_that_changes_what_it_shares_in_any_way_stays():
    names, board, seen, notes, stock = {"pi": 3}, np.zeros(2), {"a", "b"}, ["a"], {"a": {"left": 1}}

    def counts():
        counts.calls += 1

    def adds_through_a_name():
        mine = notes
        mine += ["b"]

    def changes_an_item_of_its_own_list():
        found = [stock["a"]]
        found[0]["left"] -= 1

    staying = [counts, adds_through_a_name, changes_an_item_of_its_own_list, lambda code: exec(code, names)]
    staying += [lambda: board.fill(1), lambda: seen.difference_update("a"), lambda key: setattr(counts, key, 1)]
    assert all(obstacle(tool, []) for tool in [*staying, lambda folder: os.chdir(folder)])


def test_an_error_that_a_tool_returns_loses_its_key():
    reply = "Error: 403 for https://search.invalid/v1?q=otters&key=abcd1234efgh"
    assert hide_in_reply(reply) == "Error: 403 for https://search.invalid/v1?q=otters&key=[hidden]"


def reward_with(leaf):
    shared = [leaf]
    for _ in range(50):
        shared = [shared, shared]
    return lambda completions, **_: [len(shared)] * len(completions)


def test_data_that_is_reached_by_many_paths_is_hashed_once_and_still_counts():
    first, same, other = (Reach(reward_with(leaf)).hashes() for leaf in (1, 1, 2))
    assert first == same != other
