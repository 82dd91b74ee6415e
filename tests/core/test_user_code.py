"""Whatever a reward function or a method does, the last whole step is saved."""

import asyncio
import itertools
import multiprocessing
import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file

from rewards import RewardMix
from rewards.errors import UserError
from tests.core.test_ranks import TORCHRUN, launch
from tests.parts import arguments, letters, run
from trainer.methods import GRPO
from trainer.runs import saving
from trainer.runs.checkpoint import read_state
from trainer.system import watchdog
from trainer.system.disk import numbered

HERE = "tests.core.test_user_code"
BATCH = {"prompts": ["p"], "completions": ["c"], "correct": [True], "row_names": ["row 1"], "columns": {}}


def throw(error):
    raise error


def stop():
    os.kill(os.getpid(), signal.SIGTERM)


def swallow():
    while True:
        with suppress(BaseException):
            time.sleep(600)


def in_pool():
    with ThreadPoolExecutor() as pool:
        pool.submit(time.sleep, 600).result()


def catch_once():
    with suppress(BaseException):
        time.sleep(600)


ACTS = {
    "exit": sys.exit,
    "ctrl_c": lambda: throw(KeyboardInterrupt()),
    "sleep": lambda: (stop(), time.sleep(600)),
    "regex": lambda: (stop(), re.match("(a+)+$", "a" * 99 + "b")),
    "caught": lambda: (stop(), catch_once()),
    "swallow": lambda: (stop(), swallow()),
    "pool": lambda: (stop(), in_pool()),
}


def act():
    """On the last rank alone."""
    if int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
        ACTS[os.environ["ACT"]]()


def reward(completions, trainer_state, **_):
    if trainer_state.global_step == 1:
        act()
    return letters(completions)


async def async_reward(**columns):
    return reward(**columns)


class Fragile(GRPO):
    """Acts in the second update of step 2, when the weights have already moved."""

    seen = []

    def advantages(self, rewards):
        self.seen.append(0)
        return super().advantages(rewards)

    def loss(self, scores, batch):
        self.seen[-1] += 1
        if self.seen[1:] == [2]:
            act()
        return super().loss(scores, batch)


KEYS = {
    "sync": f"reward.functions=[{HERE}.reward]",
    "async": f"reward.functions=[{HERE}.async_reward]",
    "method": f"method._target_={HERE}.Fragile",
}
COMMON = ["method=grpo", "optim.eps=1e-3"]


@pytest.fixture(scope="module")
def one_step(tiny, tmp_path_factory):
    return run(tiny(), tmp_path_factory.mktemp("one"), *COMMON, "train.steps=1") / "checkpoints/step-1"


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(watchdog, "GRACE", 0.0)
    monkeypatch.setattr(watchdog, "PATIENCE", 600.0)  # giving up would end pytest
    monkeypatch.setattr(watchdog, "TICK", 0.05)
    Fragile.seen.clear()


def assert_saved(folder, expected, atol=0.0):
    (saved,) = numbered(folder / "checkpoints").values()
    assert [read_state(saved)[key] for key in ("step", "position")] == [1, 4]
    for name in ("weights.safetensors", "optimizer.safetensors"):
        torch.testing.assert_close(load_file(saved / name), load_file(expected / name), rtol=0, atol=atol)


@pytest.mark.parametrize(("where", "name"), [*((where, "exit") for where in KEYS), ("sync", "ctrl_c")])
def test_a_failure_saves_the_step_before(tiny, tmp_path, monkeypatch, one_step, where, name):
    monkeypatch.setenv("ACT", name)
    with pytest.raises(UserError, match="(reward|Fragile).*(SystemExit|KeyboardInterrupt)"):
        run(tiny(), tmp_path, *COMMON, KEYS[where])
    assert_saved(tmp_path, one_step)


@pytest.mark.parametrize(
    ("where", "name"), [("sync", "sleep"), ("async", "regex"), ("sync", "caught"), ("method", "sleep")]
)
def test_a_signal_breaks_off_a_hang(tiny, tmp_path, monkeypatch, one_step, where, name):
    monkeypatch.setenv("ACT", name)
    assert_saved(run(tiny(), tmp_path, *COMMON, KEYS[where]), one_step)


def test_the_deadline_breaks_off_a_hang(tiny, tmp_path, monkeypatch, one_step):
    clock = time.time
    monkeypatch.setitem(
        ACTS, "late", lambda: (monkeypatch.setattr(time, "time", lambda: clock() + 1e4), time.sleep(600))
    )
    monkeypatch.setenv("ACT", "late")
    assert_saved(run(tiny(), tmp_path, *COMMON, KEYS["sync"], f"train.deadline={clock() + 5000}"), one_step)


def test_half_a_step_is_never_saved(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("ACT", "exit")
    monkeypatch.setattr(saving, "MOST_COPIED", 0)
    pytest.raises(UserError, run, tiny(), tmp_path, *COMMON, KEYS["method"])
    assert not numbered(tmp_path / "checkpoints")


def with_alarm(completions, **_):
    before = signal.signal(signal.SIGALRM, lambda *_: throw(TimeoutError()))
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    with suppress(TimeoutError):
        time.sleep(600)
    signal.signal(signal.SIGALRM, before)
    return letters(completions)


def test_a_reward_function_may_use_an_alarm(tiny, tmp_path, one_step):
    assert_saved(run(tiny(), tmp_path, *COMMON, "train.steps=1", f"reward.functions=[{HERE}.with_alarm]"), one_step)


def with_worker(completions, **_):
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=True)
    worker.start()
    worker.terminate()
    worker.join()
    time.sleep(4 * watchdog.TICK)
    return letters(completions)


def test_terminating_a_worker_ends_it_and_not_the_run(tiny, tmp_path, one_step):
    assert_saved(run(tiny(), tmp_path, *COMMON, "train.steps=1", f"reward.functions=[{HERE}.with_worker]"), one_step)


async def cancelled(**_):
    raise asyncio.CancelledError


async def exits_in_a_task(**_):
    async def inner():
        sys.exit(0)

    await asyncio.gather(inner())


async def waits(**_):
    await asyncio.sleep(600)


def generator(**_):
    yield 1 / 0


def endless(**_):
    return itertools.count()


def huge(**_):
    return [10**5000]


def base(**_):
    raise BaseException("odd")


@pytest.mark.parametrize(
    ("name", "cause"),
    {
        "cancelled": "row 1: CancelledError",
        "exits_in_a_task": "row 1: SystemExit",
        "generator": "row 1: ZeroDivisionError",
        "endless": "more than 1 values",
        "huge": "too large for a float for row 1",
        "base": "BaseException: odd",
    }.items(),
)
def test_a_failure_is_named_without_waiting_for_the_others(name, cause):
    with pytest.raises(UserError, match=f"{name} .*{cause}"):
        RewardMix([f"{HERE}.{name}", f"{HERE}.waits"])(**BATCH)


def test_async_functions_work_inside_a_running_loop():
    async def notebook():
        return RewardMix([f"{HERE}.async_reward"])(**BATCH)[0]

    assert asyncio.run(notebook()) == [1 / 12]


@pytest.mark.parametrize("key", ["reward.functions=[at_import.f]", "method._target_=at_import.M"])
@pytest.mark.parametrize(("code", "cause"), [("raise SystemExit", "SystemExit"), ("while True: pass", "deadline")])
def test_a_fault_at_import_is_named(tiny, tmp_path, monkeypatch, key, code, cause):
    (tmp_path / "at_import.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    deadline = [f"train.deadline={time.time() + 10}"] if cause == "deadline" else []
    with pytest.raises(UserError, match=f"{cause}.*at_import.py, line 1"):
        run(tiny(), tmp_path / "run", key, *deadline)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "name", "strategy"),
    [
        *(("sync", "pool", None), ("method", "swallow", None), ("method", "exit", "fsdp2")),
        *(("sync", "swallow", "fsdp2"), ("method", "sleep", "ddp"), ("async", "exit", "ddp")),
    ],
)
def test_the_processes_end_with_the_step_saved(tiny, tmp_path, monkeypatch, one_step, where, name, strategy):
    monkeypatch.setenv("ACT", name)
    keys = arguments(tiny(), tmp_path, *COMMON, KEYS[where], f"hardware.strategy={strategy or 'ddp'}")
    done = launch([*(TORCHRUN if strategy else [sys.executable]), "-m", "trainer", *keys])
    assert bool(done.returncode) == (name == "exit") == ("SystemExit" in done.stderr), done.stderr[-3000:]
    assert_saved(tmp_path, one_step, atol=1e-5)
