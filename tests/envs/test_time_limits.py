"""The time limit of tools and environments, for calls that block an event loop or hold the GIL."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.envs import hard_tools
from tests.envs.support import Stage
from tests.envs.test_episodes import CHATML, END, answers, call, with_tool
from trainer.envs import timed
from trainer.envs.workers import Workers, obstacle

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tools run in workers only on Linux")
LATE = "Error: no result within 0.4 seconds"


def is_gone(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_calls_that_hold_the_gil_or_block_end_at_the_limit_and_later_ones_work(tiny, tmp_path):
    tools = "rollout.tools=[tests.envs.hard_tools.work,tests.envs.hard_tools.nap]"
    stage = Stage(tiny("qwen3"), CHATML, tools, "rollout.tool_timeout=0.4")
    calls = [call("work", kind=kind, file=str(tmp_path / kind)) for kind in ("regex", "power", "deaf", "die")]
    calls.append(call("nap", seconds=600))
    done = stage.play(*([one + END, call("nap", seconds=0) + END, END] for one in calls), tokens=900)
    first, then = zip(*map(answers, done), strict=True)
    assert first == (LATE, LATE, LATE, "Error: the tool's process ended, perhaps for lack of memory", LATE)
    assert set(then) == {"awake"}
    assert (tmp_path / "regex").exists() and (tmp_path / "power").exists()  # Their `finally` blocks ran.
    assert is_gone(int((tmp_path / "deaf").read_text()))


def test_a_worker_serves_many_calls_and_ends_with_its_owner():
    workers = Workers({"work": hard_tools.work}, 20)
    (pid,) = {int(workers.run_tool("work", {"kind": ""})) for _ in range(20)}
    assert pid != os.getpid()
    del workers
    gc.collect()
    assert is_gone(pid)


def test_slow_calls_run_side_by_side(tmp_path):
    def meet(name):
        (tmp_path / name).touch()
        while len(os.listdir(tmp_path)) < 3:
            time.sleep(0.01)
        return name

    workers = Workers({"meet": meet}, 20)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda name: workers.run_tool("meet", {"name": name}), "abc")) == list("abc")


def test_only_a_tool_that_shares_no_state_leaves_the_process(tiny):
    pages, log, lock, count, board = {"a": ["b"]}, [], threading.Lock(), 0, {"goal": 1}

    def counts():
        nonlocal count
        count += 1

    def writes():
        pages["a"].append("c")

    def through_an_alias():
        patterns = hard_tools.PATTERNS
        patterns["new"] = "a"

    def fills_its_own():
        found = []
        found.append(hard_tools.PATTERNS["nested"])

    class Game:
        def reset(self):
            board["goal"] = 2

    assert obstacle(hard_tools.work, [hard_tools.counted, Game]) is None  # It only reads its dict.
    assert obstacle(fills_its_own, []) is None
    for tool, reason in {
        counts: "count",
        writes: "pages",
        through_an_alias: "PATTERNS",
        hard_tools.counted: "CALLS",
        lambda: print(log): "log",
        lambda: lock.locked(): "class lock",
        lambda: board["goal"]: "board",
    }.items():
        assert reason in obstacle(tool, [Game])
    with_tool(tiny, counts).play([call("counts") * 2 + END, END])
    assert count == 2


def test_a_call_that_blocks_the_shared_loop_costs_later_calls_nothing(monkeypatch):
    monkeypatch.setattr(timed._Loop, "current", None)
    monkeypatch.setattr(timed, "SHORT_WAIT", 0.3)
    release, ended = threading.Event(), threading.Event()

    async def block():
        release.wait(60)

    async def spin():
        try:
            while True:
                pass
        finally:
            ended.set()

    async def where():
        return asyncio.get_running_loop()

    first = timed.within(20, where)
    with pytest.raises(timed.Overdue):
        timed.within(0.1, spin)
    assert ended.wait(10) and timed.within(20, where) is first
    with pytest.raises(timed.Overdue):
        timed.within(0.1, block)
    second = timed.within(0.5, where)
    assert second is not first and timed.within(20, where) is second
    release.set()
    deadline = time.monotonic() + 20
    while not first.is_closed():  # Else a long run would use up its file descriptors.
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("stop", [None, signal.SIGTERM, signal.SIGINT])
def test_a_frozen_process_is_ended_and_the_call_is_named(stop):
    command = [sys.executable, "-m", "tests.envs.hard_tools", "600" if stop else "0.2"]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "called\n"
            if stop:
                time.sleep(1)
                process.send_signal(stop)
            assert "error: the run is stuck in the tool counted" in process.communicate(timeout=60)[1]
            assert process.returncode == -signal.SIGKILL
        finally:
            process.kill()
