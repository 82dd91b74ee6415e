"""A contest under `python -m launch`."""

import json
import sysconfig
from pathlib import Path

import pytest
import yaml

from launch import cli
from tests.contest import support


def test_a_launch_says_a_contests_cost_and_gives_each_gpu_a_job(hub, capsys):
    lines = ["experiment=study_math", "contest.methods=[grpo]", "contest.updates=null", "contest.lrs=[1e-6]"]
    lines += ["contest.challenger=null", "contest.stress=10", "train.steps=100"]
    assert cli.run(["--flavor=h200x4", "--max-cost=50", "--detach", "--", *lines]) == 0
    command = hub.jobs[0]["command"]
    assert "sweep.parallel=4" in command and not any(word.startswith("--ranks") for word in command)
    assert "In all: at most 2,400 steps" in capsys.readouterr().out  # 8 seeds × 100 steps × (2 rates and the control)


@pytest.mark.slow
def test_a_launched_contest_ships_an_arms_code_and_its_runs_have_the_deadline(hub, tiny):
    least = "contest.methods=[grpo,flipped]", "contest.lrs=[2e-2]", "contest.seeds=2", "contest.control=false"
    lines = [line for line in support.arguments(tiny(), Path.cwd(), *least) if not line.startswith("output_dir")]
    Path("conf/method/flipped.yaml").write_text("_target_: backwards.Flipped")
    Path("backwards.py").write_text(
        "from trainer.methods import GRPO\n\nclass Flipped(GRPO):\n"
        "    def advantages(self, rewards):\n        return -super().advantages(rewards)\n"
    )
    borrowed = {"PYTHONPATH": sysconfig.get_path("purelib"), "PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1"}
    cli.run(["--flavor=cpu-basic", "--max-cost=0.05", "--name=a", "--", *lines])
    done = hub.run_last_job(**borrowed)
    assert done.returncode == 0, done.stdout + done.stderr
    cli.run(["fetch", "a"])
    found = json.loads(Path("outputs/a/verdicts.json").read_text())
    assert not found["design_changed"] and set(found["arms"]) == {"start", "grpo", "flipped"}
    deadlines = [
        yaml.safe_load(file.read_text())["train"]["deadline"]
        for file in Path("outputs/a/final").glob("*/*/config.yaml")
    ]
    assert len(deadlines) == 4 and all(deadlines)
