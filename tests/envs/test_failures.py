"""An environment that fails: no episode gains by it, and a run does not go on without it."""

import json
import time

import pytest

import trainer
from evaluation.metrics.results import summarise_rewards
from rewards import RewardMix
from tests.envs.support import CHAT, Scripted, Stage
from tests.envs.test_episodes import END, with_env
from tests.parts import configure
from trainer.collect.advantages import assign_advantages
from trainer.collect.groups import GroupSampler
from trainer.collect.rewarder import reward_groups
from trainer.data.tasks import Task
from trainer.envs import Step
from trainer.errors import StepFailed
from trainer.methods import GRPO
from trainer.types import Problem


class Toll:
    """Each honest move costs as much as its length."""

    def reset(self):
        return None

    def step(self, reply):
        if reply == "hang":
            time.sleep(3)
        return Step(reward=-len(reply) / (reply != "crash"))


def sample(stage: Stage, *scripts, size=None):
    size = size or len(scripts)
    sampler = Scripted(stage.tokenizer, [[turn + END for turn in script] for script in scripts])
    groups = GroupSampler(sampler, None, stage.reader, stage.runtime.ranks, stage.runtime.episodes)
    problem = Problem("p", "Go.", "", verifier=None)
    tasks = dict.fromkeys(range(len(scripts) // size), Task(problem, stage.prompter.encode(problem)))
    return groups.sample(tasks, size, 300, stage.reader.sampling(), 0)


def test_an_episode_that_breaks_the_environment_gets_its_groups_lowest_reward(tiny):
    stage = with_env(tiny, Toll, "rollout.tool_timeout=0.5")
    ((_, group),) = sample(stage, ["a"], ["abc"], ["crash", "a"], ["hang"])
    reward_groups([group], RewardMix(["rewards.environment"]))
    assert group.reward_parts["environment"] == [-1, -3, -1, 0] and group.rewards == [-1, -3, -3, -3]
    assign_advantages([group], GRPO())
    best, worst, *failed = (completion.advantage for completion in group.completions)
    assert best > 0 > worst and failed == [worst, worst]


def test_a_problem_whose_episodes_all_fail_does_not_lift_the_held_out_reward(tmp_path):
    rows = [{"problem_id": "a", "reward": -1.0}, {"problem_id": "b", "reward": -3.0}]
    rows += [{"problem_id": "c", "reward": 0.0, "failure": "raised KeyError"}]
    rest = {"gold": "", "truncated": False, "reward_parts": {}}
    (path := tmp_path / "samples.jsonl").write_text(
        "".join(json.dumps(row | rest | {"problem": row["problem_id"]}) + "\n" for row in rows)
    )
    assert summarise_rewards(path, sampling={}, reward={})["Reward"] == pytest.approx(-7 / 3)


def test_an_environment_that_has_worked_may_fail_for_a_while_but_not_for_ever(tiny, monkeypatch):
    monkeypatch.setattr("trainer.collect.episodes.MOST_FAILED", 4)
    stage, crash = with_env(tiny, Toll), ["crash", "a"]
    assert len(list(sample(stage, crash, crash, ["a"], crash, size=2))) == 2
    assert len(list(sample(stage, crash, crash))) == 1
    with pytest.raises(StepFailed, match="failed in every one of the last 2 episodes.*ZeroDivisionError"):
        next(sample(stage, crash, crash))  # The group is not handed out, so no evaluation stores it.


def test_an_environment_that_always_fails_stops_the_run(tiny, tmp_path):
    class Broken(Toll):
        def step(self, reply):
            raise ConnectionError("the simulator is down")

    overrides = [*CHAT, "rollout.stop=[a,e,i,o,u]", "rollout.max_turns=1", "rollout.max_new_tokens=60"]
    with pytest.raises(trainer.UserError, match=r"every one.*simulator is down \(test_failures.py, line"):
        trainer.train(configure(tiny("qwen2"), tmp_path, *overrides), env=Broken)
    assert not (tmp_path / "results.json").exists()
