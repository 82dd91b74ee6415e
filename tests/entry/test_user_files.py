"""Real runs in a folder that has its own rewards.py and evaluation.py, with the user's code named by file."""

import json
import os
import subprocess
import sys

import pytest

from tests.contest import support
from tests.entry.conftest import ROOT
from tests.parts import SMALL_EVAL, arguments, metrics, results

pytestmark = pytest.mark.slow

REWARDS = """
from rewards import correctness  # This is still Tether's package.
from trainer.methods import GRPO

def mine(completions, **_):
    return [len(set(text)) for text in completions]

class Mine(GRPO):
    def advantages(self, rewards):
        return 2 * super().advantages(rewards)
"""
EVALUATION = """
from trainer.envs import Step

def always(completion, **_):
    return True

def look(word: str) -> str:
    '''Look a word up.

    Args:
        word: The word.
    '''
    return word

class Game:
    def reset(self, **_):
        return None

    def step(self, text):
        return Step(reward=1.0)
"""
OWN = ["reward.functions=[rewards.py:mine]", "reward.verifier=evaluation.py:always"]
SCRIPT = "import sys; from trainer.__main__ import main; sys.exit(main())"  # An install writes this as `tether`.


@pytest.fixture
def command(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    (tmp_path / "evaluation.py").write_text(EVALUATION)

    def command(*words, start=("-P", "-c", SCRIPT)):
        environment = os.environ | {"PYTHONPATH": str(ROOT), "WANDB_MODE": "disabled"}
        line = [sys.executable, *start, *words]
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return command


def test_a_run_trains_resumes_and_is_scored(command, tiny, tmp_path):
    keys = [*SMALL_EVAL, *OWN, "method=grpo", "method._target_=rewards.py:Mine"]
    command(*arguments(tiny(), "run", *keys, "train.steps=1"))
    done = command(*arguments(tiny(), "run", *keys, "train.steps=2"), start=("-m", "trainer"))
    assert "Resuming after step 1" in done.stderr
    assert (
        all(row["reward/mine"] > 0 for row in metrics(tmp_path / "run")) and results(tmp_path / "run")["Pass@1"] == 100
    )

    (tmp_path / "in.jsonl").write_text(json.dumps({"problem": "1 + 1?", "answer": "2", "completion": "3"}))
    command("score", "in.jsonl", "--verifier", "evaluation.py:always", "--out", "scored")
    assert results(tmp_path / "scored")["Pass@1"] == 100


@pytest.mark.parametrize("key", ["rollout.tools=[evaluation.py:look]", "rollout.env=evaluation.py:Game"])
def test_tools_and_environments_are_named_by_file(key, command, tiny, tmp_path):
    keys = [
        key,
        "prompt=chat",
        "model.chat_template=chatml_tools",
        "reward.functions=[rewards.py:mine]",
        "train.steps=1",
    ]
    command(*arguments(tiny("qwen2"), "run", *keys))
    assert metrics(tmp_path / "run")[0]["reward/mine"] > 0


@pytest.mark.parametrize("launcher", ["tether", "joblib", "submitit_local"])
def test_a_sweep_runs_and_is_compared(launcher, command, tiny, tmp_path):
    command("-m", f"hydra/launcher={launcher}", *arguments(tiny(), "s", *SMALL_EVAL, *OWN, "train.steps=1", "seed=0,1"))
    assert [results(tmp_path / f"s/seed={seed}")["Pass@1"] for seed in (0, 1)] == [100, 100]
    command("compare", "s", "--out", "s/report.html")
    assert (tmp_path / "s/report.html").exists()


def test_a_contest_runs(command, tiny, tmp_path):
    least = "contest.methods=[grpo,flipped]", "contest.lrs=[2e-2]", "contest.seeds=2", "contest.control=false"
    lines = support.arguments(tiny(), tmp_path, *least, "train.steps=2", OWN[0])
    (tmp_path / "conf/method/flipped.yaml").write_text("_target_: rewards.py:Mine")
    command(*lines)
    assert set(support.verdicts(tmp_path / "contest")["arms"]) == {"start", "grpo", "flipped"}
    assert all("reward/mine" in metrics(run)[0] for run in tmp_path.glob("contest/final/flipped/*/"))
