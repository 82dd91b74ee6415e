"""Every environment is closed once, however its episode ends, and never while one of its calls runs."""

import asyncio
import os
import signal
import time

import pytest

import trainer
from tests.envs.support import CHAT, Stage
from tests.parts import configure
from trainer.envs import Step
from trainer.errors import StepFailed


def noting(on_reset=lambda: "Go.", on_step=Step):
    """Return an environment's class, whose list `made` has every instance."""

    class Noting:
        made = []

        def __init__(self):
            self.closes, self.busy = [], False
            self.made.append(self)

        def reset(self):
            return on_reset()

        def step(self, reply):
            self.busy = True
            try:
                return on_step(reply)
            finally:
                self.busy = False

        def close(self):
            self.closes.append("while busy" if self.busy else "idle")

    return Noting


def assert_closed(env):
    assert env.made and [one.closes for one in env.made] == [["idle"]] * len(env.made)


def stage(tiny, env, *overrides):
    return Stage(tiny("qwen2"), "rollout.env=own.Env", "rollout.max_turns=2", *overrides, **{"own.Env": env})


def test_however_an_episode_ends(tiny):
    env = noting(on_step=lambda reply: {"win": Step(), "more": Step("Again.")}[reply])
    done = stage(tiny, env).play(["win"], ["more", "more"], ["raise", "win"], ["long " * 200], tokens=150)
    assert [one.truncated for one in done] == [False, True, False, True] and len(env.made) == 4
    assert_closed(env)


@pytest.mark.parametrize("fault", [{"on_reset": lambda: 1 / 0}, {"on_step": lambda reply: "no step"}])
def test_when_the_round_fails(tiny, fault):
    playing = stage(tiny, env := noting(**fault))
    with pytest.raises(StepFailed):
        playing.play(["a"], ["b"], ["c"])
    playing.runtime.episodes.close()
    assert_closed(env)


def test_an_async_close_that_fails_costs_no_episode(tiny, caplog):
    class Failing(noting(on_step=lambda reply: Step(reward=1))):
        async def close(self):
            await asyncio.sleep(0)
            raise OSError("gone")

    assert [one.episode.reward for one in stage(tiny, Failing).play(["a"], ["b"])] == [1, 1]
    assert caplog.text.count("close() raised OSError: gone") == 1


@pytest.mark.slow
@pytest.mark.parametrize("how", ["signal", "fault"])
def test_when_a_run_ends_in_the_middle_of_a_step(tiny, tmp_path, how):
    first = iter([True])

    def on_step(reply):
        if next(first, False):
            return os.kill(os.getpid(), signal.SIGINT) or Step("More.") if how == "signal" else "no step"
        time.sleep(2)
        return Step("More.")

    turns = ["rollout.stop=[a,e,i,o,u]", "rollout.max_new_tokens=200"]
    config = configure(tiny("qwen2"), tmp_path, *CHAT, *turns)
    with pytest.raises(KeyboardInterrupt if how == "signal" else StepFailed):
        trainer.train(config, env=(env := noting(on_step=on_step)))
    assert not (tmp_path / "model").exists()
    assert_closed(env)
