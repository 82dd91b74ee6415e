import json
import os
import shlex
import signal
import sys
import time

import pytest


def read(tmp_path, name):
    return {file.parent.name: json.loads(file.read_text()) for file in tmp_path.rglob(name)}


def wait_for(tmp_path, name, count=1):
    give_up = time.time() + 60
    while sum(file.stat().st_size > 0 for file in tmp_path.rglob(name)) < count:
        assert time.time() < give_up
        time.sleep(0.02)


def test_each_job_has_a_process_and_a_failure_stops_nothing(tether, tmp_path):
    done = tether("-m", "prompt.system=crash,refuse,fine", "output_dir=it's a sweep", "data.problem_column=007")
    assert done.returncode == 1
    seen = read(tmp_path, "seen.json")
    assert len({record["pid"] for record in seen.values()}) == 2
    config = seen["prompt.system=fine"]["config"]
    assert config["output_dir"] == str(tmp_path / "it's a sweep/prompt.system=fine")
    assert (config["wandb"]["group"], config["data"]["problem_column"]) == ("it's a sweep", "007")
    table = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert table[1:4] == [
        "prompt.system=crash failed (exit 1)",
        "prompt.system=refuse failed (exit 1)",
        "prompt.system=fine finished Pass@1 12.5 → 50.0",
    ]
    assert shlex.split(table[-1])[:3] == ["tether", "compare", str(tmp_path / "it's a sweep")]


@pytest.mark.slow
def test_jobs_run_side_by_side_one_to_a_gpu(tether, tmp_path):
    done = tether("-m", "seed=0,1,2", "prompt.system=meet", "sweep.parallel=2", CUDA_VISIBLE_DEVICES="3,5,6")
    assert done.returncode == 0, done.stderr
    gpus = {name: record["gpu"] for name, record in read(tmp_path, "seen.json").items()}
    assert (gpus["seed=0"], gpus["seed=1"]) == ("3", "5") and gpus["seed=2"] in ("3", "5")
    (log,) = tmp_path.glob("multirun/*/*/seed=0.log")
    assert "our news" in log.read_text() and "our news" not in done.stderr


@pytest.mark.parametrize(
    ("env", "said"), [({"CUDA_VISIBLE_DEVICES": "0"}, "a GPU for each job"), ({"WORLD_SIZE": "2"}, "torchrun")]
)
def test_a_sweep_that_cannot_share_the_machine_is_refused(env, said, tether, tmp_path):
    done = tether("-m", "seed=0,1", "sweep.parallel=2", **env)
    assert done.returncode == 1 and said in done.stderr and list(tmp_path.iterdir()) == []


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_job_once_and_stops_the_sweep(number, start, tmp_path):
    sweep = start("-m", "seed=0,1", "prompt.system=wait")
    wait_for(tmp_path, "seen.json")
    os.killpg(sweep.pid, number)  # to the whole group, as a terminal sends it
    out, _ = sweep.communicate(timeout=60)
    assert sweep.returncode == 0
    assert {name: results["heard"] for name, results in read(tmp_path, "results.json").items()} == {"seed=0": [number]}
    assert "seed=0  stopped" in out and "seed=1  not started" in out and "output_dir=" in out


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_a_job_stops_when_the_sweep_is_killed(start, tmp_path):
    sweep = start("-m", "seed=0,1", "prompt.system=wait")
    wait_for(tmp_path, "seen.json")
    sweep.kill()
    wait_for(tmp_path, "results.json")
    assert read(tmp_path, "results.json")["seed=0"]["heard"] == [signal.SIGTERM]


def test_no_job_starts_past_the_deadline_or_after_one_that_it_stopped(tether, tmp_path):
    done = tether("-m", "seed=0,1", "train.deadline=1")
    assert done.returncode == 0 and done.stdout.count("not started") == 2 and list(tmp_path.iterdir()) == []
    tether("-m", "prompt.system=stop,fine", f"train.deadline={time.time() + 3600}")
    assert list(read(tmp_path, "seen.json")) == ["prompt.system=stop"]


@pytest.mark.slow
def test_a_job_with_its_own_time_limit_does_not_stop_the_sweep(tether, tmp_path):
    tether("-m", "prompt.system=stop,fine", f"train.deadline={time.time() + 3600}", "train.max_seconds=5")
    assert len(read(tmp_path, "seen.json")) == 2


@pytest.mark.slow
def test_a_job_that_ends_well_without_results_is_not_called_finished(tether):
    done = tether("-m", "prompt.system=interrupted", "seed=0,1", "output_dir=s")
    assert done.returncode == 0 and "finished" not in done.stdout and "To finish what is left" in done.stdout
