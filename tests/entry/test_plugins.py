"""Hydra's launchers and sweepers, the real ones."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from rewards.errors import UserError
from tests.entry.conftest import ROOT
from tests.entry.test_sweep import read, wait_for
from trainer.cli.app import check_can_run
from trainer.cli.compose import compose_plan
from trainer.cli.objective import read_objective, sweeper_direction

OPTUNA = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0", "output_dir=s"]
DISTANCE = ["sweep.objective=distance", "hydra.sweeper.direction=minimize"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("hydra/launcher=submitit_local", "add -m"),
        ("-m hydra/launcher=submitit_slurm", "finds no Slurm"),
        ("-m hydra/launcher=submitit_local hydra.launcher.tasks_per_node=2", "must be 1"),
        ("-m hydra/launcher=joblib sweep.parallel=2", "Tether's own launcher"),
        ("-m hydra/sweeper=optuna", "sweep.objective=Pass@1"),
        ("-m sweep.objective=Pass@32", "gives Pass@1, "),
        ("-m sweep.objective=Pass@1 eval=none", "needs an evaluation"),
        ("-m hydra/sweeper=optuna sweep.objective=loss hydra.sweeper.direction=max", "minimize or maximize"),
        ("-m hydra/sweeper=optuna sweep.objective=entropy", "high or low; set hydra.sweeper.direction"),
        ("-m sweep.objective=NLL", "only command=sft"),
    ],
)
def test_what_would_fail_later_is_refused_at_once(line, said, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=said):
        check_can_run(compose_plan(shlex.split(line)))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("keys", "direction"),
    [
        *((f"sweep.objective={name}", "maximize") for name in ("Pass@1", "sets.aime24.Maj@32", "reward/brevity")),
        *((f"sweep.objective={name}", "minimize") for name in ("test.NLL", "loss", "truncated")),
        ("sweep.objective=Pass@1 hydra.sweeper.direction=minimize", "minimize"),
    ],
)
def test_a_search_goes_where_its_metric_is_better(keys, direction):
    assert sweeper_direction(compose_plan([*OPTUNA, *keys.split()])) == direction


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["tether", "joblib", "submitit_local"])
def test_a_copied_variable_reaches_the_job_and_no_file(launcher, tether, tmp_path):
    keys = [f"hydra/launcher={launcher}", "hydra.job.env_copy=[A_KEY,CUDA_VISIBLE_DEVICES]", "prompt.system=record"]
    done = tether("-m", *keys, "output_dir=s", A_KEY="sesame-41", CUDA_VISIBLE_DEVICES="7")
    assert done.returncode == 0 and (tmp_path / "s/multirun.yaml").exists(), done.stderr
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"sesame-41" in file.read_bytes()]
    assert launcher == "submitit_local" or read(tmp_path, "seen.json")["run"]["gpu"] == "7"  # submitit sets its own


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "send"), [(2, os.killpg), (4, os.killpg), (2, os.kill), (1, os.killpg)])
def test_ctrl_c_under_joblib_lets_the_jobs_save_and_starts_no_more(workers, send, start, tmp_path):
    launcher = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={workers}"]
    sweep, running = start("-m", *launcher, "seed=0,1,2", "prompt.system=wait"), min(workers, 3)
    wait_for(tmp_path, "seen.json", running)
    send(sweep.pid, signal.SIGINT)
    assert "Traceback" not in sweep.communicate(timeout=120)[1] and sweep.returncode == 130
    assert [results["heard"] for results in read(tmp_path, "results.json").values()] == [[signal.SIGINT]] * running


def test_storage_that_would_fail_names_the_remedy(monkeypatch):
    monkeypatch.setattr("trainer.cli.launcher.version", {"optuna": "2.10.1", "sqlalchemy": "2.1.0"}.get)
    with pytest.raises(UserError, match="sqlalchemy<2"):
        check_can_run(compose_plan([*OPTUNA, "hydra.sweeper.storage=sqlite:///a.db"]))


def test_a_missing_plugin_names_its_extra(monkeypatch):
    Plugins.instance()
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], "joblib.yaml")
    with pytest.raises(UserError, match=r"pip install 'tether-rl\[joblib\]'"):
        compose_plan(["-m", "hydra/launcher=joblib", "method=dapo"])


def test_the_objective_is_a_result_or_the_last_steps_metric(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"reward": 0.1}\n{"reward": 0.4}\n{"reward": 0.')
    with pytest.raises(UserError, match="has no results"):
        read_objective("reward", tmp_path)
    (tmp_path / "results.json").write_text('{"NLL": 2, "test": {"NLL": 3}}')
    assert [read_objective(name, tmp_path) for name in ("reward", "NLL", "test.NLL")] == [0.4, 2, 3]
    with pytest.raises(UserError, match="did you mean reward?"):
        read_objective("rewards", tmp_path)


@pytest.mark.parametrize("launcher", ["tether", pytest.param("joblib", marks=pytest.mark.slow)])
def test_optuna_finds_the_best_of_its_trials(launcher, tether, tmp_path):
    search = ["optim.lr=interval(0.1,0.9)", *DISTANCE, "hydra.sweeper.n_trials=2"]
    done = tether(*OPTUNA, *search, f"hydra/launcher={launcher}")
    assert done.returncode == 0 and done.stdout.count("finished") == 2, done.stderr
    rates = {name: seen["config"]["optim"]["lr"] for name, seen in read(tmp_path, "seen.json").items()}
    assert set(rates) == {f"optim.lr={rate}" for rate in rates.values()}
    best = yaml.safe_load((tmp_path / "s/optimization_results.yaml").read_text())
    assert best["best_params"] == {"optim.lr": min(rates.values(), key=lambda rate: abs(rate - 0.3))}


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the extra brings SQLAlchemy 1 only where it has a wheel")
def test_a_study_goes_on_from_its_storage_and_outlives_failed_trials(tether, tmp_path):
    import optuna

    storage = f"sqlite:///{tmp_path}/study.db"
    line = [*OPTUNA, "prompt.system=fine,crash", "sweep.objective=Pass@1", "hydra.sweeper.n_trials=4"]
    line += [f"hydra.sweeper.storage={storage}", "hydra.sweeper.study_name=a", "hydra.sweeper.max_failure_rate=1"]
    tether(*line)
    tether(*line)
    study = optuna.load_study(study_name="a", storage=storage)
    trials = study.trials
    assert len(trials) == 8 and study.direction.name == "MAXIMIZE"
    assert {(trial.params["prompt.system"], trial.value) for trial in trials} == {("fine", 50), ("crash", None)}


@pytest.mark.slow
@pytest.mark.parametrize("sweeper", ["basic", "optuna"])
def test_an_experiment_file_may_hold_the_whole_sweep(sweeper, tether, tmp_path):
    hydra = {"mode": "MULTIRUN", "sweeper": {"params": {"optim.lr": "0.1,0.2", "seed": 5}}}
    defaults = [{"override /hydra/sweeper": sweeper}]
    if sweeper == "optuna":
        defaults.append({"override /hydra/sweeper/sampler": "grid"})
        hydra["sweeper"]["direction"] = "minimize"
    (tmp_path / "own/experiment").mkdir(parents=True)
    mine = yaml.safe_dump({"defaults": defaults, "hydra": hydra, "sweep": {"objective": "distance"}})
    (tmp_path / "own/experiment/mine.yaml").write_text(f"# @package _global_\n{mine}")
    done = tether("--config-dir=own", "experiment=mine")
    assert done.returncode == 0, done.stderr
    assert [seen["config"]["seed"] for seen in read(tmp_path, "seen.json").values()] == [5, 5]


@pytest.mark.slow
def test_a_signal_ends_a_search(start, tmp_path):
    sweep = start(*OPTUNA, "optim.lr=interval(0.1,0.9)", *DISTANCE, "prompt.system=wait")
    wait_for(tmp_path, "seen.json")
    sweep.terminate()
    assert "stopped" in sweep.communicate(timeout=60)[0]
    assert sweep.returncode == 0 and len(read(tmp_path, "seen.json")) == 1


@pytest.mark.slow
def test_joblib_gives_each_job_a_process_and_a_failure_stops_nothing(tether, tmp_path):
    done = tether("-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "prompt.system=crash,record,fine")
    assert done.returncode == 1 and done.stderr.endswith("error: job prompt.system=crash failed (exit 1)\n")
    assert len({seen["pid"] for seen in read(tmp_path, "seen.json").values()}) == 3
    assert set(read(tmp_path, "results.json")) == {"prompt.system=record", "prompt.system=fine"}
    assert list(tmp_path.glob("multirun/*/*/prompt.system=record/.hydra/config.yaml"))


@pytest.mark.parametrize(
    "number", [signal.SIGUSR2, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)], ids=["requeued", "ignored"]
)
def test_a_job_under_submitit_stops_cleanly_and_starts_again(number, start, tmp_path):
    sweep = start("-m", "hydra/launcher=submitit_local", "prompt.system=wait", "output_dir=s")
    wait_for(tmp_path, "seen.json")
    first = read(tmp_path, "seen.json")["run"]["pid"]
    psutil.Process(first).parent().send_signal(number)
    out, err = sweep.communicate(timeout=100)
    assert sweep.returncode == 0 and "run  finished" in out, err
    assert read(tmp_path, "seen.json")["run"]["pid"] != first


@pytest.mark.slow
def test_a_job_saves_when_the_requeue_signal_reaches_every_process(start, tmp_path):
    sweep = start("-m", "hydra/launcher=submitit_local", "prompt.system=wait", "output_dir=s")
    wait_for(tmp_path, "seen.json")
    job = psutil.Process(read(tmp_path, "seen.json")["run"]["pid"])
    task = job.parent()
    job.send_signal(signal.SIGUSR2)
    assert not psutil.wait_procs([job], timeout=1)[0], "it died without saving"
    task.send_signal(signal.SIGUSR2)
    out, err = sweep.communicate(timeout=100)
    assert sweep.returncode == 0 and "run  finished" in out, err


@pytest.mark.slow
def test_a_preempted_run_ends_as_one_that_was_left_alone(tiny, tmp_path):
    from tests.parts import arguments

    def command(name, *more):
        return [sys.executable, "-m", "trainer", *arguments(tiny(), tmp_path / name, "train.steps=60", *more)]

    environment = {**os.environ, "PYTHONPATH": str(ROOT), "WANDB_MODE": "disabled"}
    subprocess.run(command("alone"), env=environment, check=True)
    sweep = subprocess.Popen(command("s", "-m", "hydra/launcher=submitit_local"), env=environment, cwd=tmp_path)
    try:
        wait_for(tmp_path / "s", "metrics.jsonl")
        (task,) = [p for p in psutil.Process(sweep.pid).children(True) if "submitit.core._submit" in p.cmdline()]
        for process in (task, *task.children()):  # as Slurm does it
            process.terminate()
        time.sleep(0.05)
        task.send_signal(signal.SIGUSR2)
        assert sweep.wait(300) == 0
    finally:
        sweep.kill()
    logs = "".join(file.read_text() for file in tmp_path.glob("s/.submitit/*/*_log.*"))
    assert "Requeued job" in logs and "Resuming after step" in logs
    folders = (tmp_path / "alone", tmp_path / "s/run")
    rows = [(folder / "metrics.jsonl").read_text().splitlines() for folder in folders]
    assert len({tuple(json.loads(row)["batch_sha256"] for row in lines) for lines in rows}) == 1
    assert len({(folder / "model/model.safetensors").read_bytes() for folder in folders}) == 1
    assert (tmp_path / "s/run/.hydra/config.yaml").exists()
