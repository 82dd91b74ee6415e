import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from launch import cli
from launch.job import run_until
from rewards.errors import UserError
from tests.entry.support import shrunk
from tests.launch.loopback import TOKEN
from trainer.cli.compose import compose_jobs

ROOT = Path(__file__).resolve().parents[2]
H200 = "--flavor h200 --max-cost 2"
WANDB_KEY = "0123456789" * 4
REWARD = "import helper\n\ndef longer(completions, **columns):\n    return [helper.size(c) for c in completions]\n"


def launch(line):
    return cli.run(shlex.split(line))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def trainer_arguments(job):
    return job["command"][job["command"].index("--") + 1 :]


def test_a_dry_run_needs_no_login_network_or_torch(hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    command = [sys.executable, "-X", "importtime", "-m", "launch", *f"{H200} --dry-run -- experiment=budget".split()]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0 and hub.requests == [] and list(Path().iterdir()) == []
    assert all(text in done.stdout for text in ("$5.00 an hour (a stored price", "23 minutes", "at most $2.00"))
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_a_launch_uses_the_live_price_and_sends_tokens_as_secrets_only(hub, capsys, monkeypatch):
    write({os.environ["NETRC"]: f"machine api.wandb.ai login user password {WANDB_KEY}"})
    monkeypatch.setenv("JUDGE_KEY", "judge-key")
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    assert launch("--flavor l4x1 --max-cost $1 --secret JUDGE_KEY --with nltk==3.9 -- experiment=budget") == 0
    (job,), out = hub.jobs, capsys.readouterr().out
    assert (job["flavor"], job["timeoutSeconds"]) == ("l4x1", 49 * 60)  # 2 cents a minute, not the stored price
    assert "$1.20 an hour" in out and "step 1\nstep 2\nCOMPLETED" in out
    assert job["environment"] == {"WANDB_PROJECT": "mine"}
    secrets = job.pop("secrets")
    assert secrets == {"HF_TOKEN": TOKEN, "WANDB_API_KEY": WANDB_KEY, "JUDGE_KEY": "judge-key"}
    shipped = "".join(file.read_text() for file in hub.bucket.rglob("*") if file.is_file())
    assert not any(value in out + json.dumps(job) + shipped for value in secrets.values())
    requirements = (hub.mounts()["/tether/inputs"] / "requirements.txt").read_text()
    assert "nltk==3.9\n" in requirements and "wandb" in requirements and "tether" not in requirements


@pytest.mark.parametrize("own_server", [False, True])
def test_a_fresh_wandb_login_reaches_the_job_with_its_address(hub, own_server):
    import wandb

    if own_server:
        wandb.login(key=WANDB_KEY, host=hub.url, verify=False)
    else:  # This is the part of a login that writes the file, and it contacts no server.
        wandb.sdk.lib.wbauth.write_netrc_auth(host=wandb.Settings().base_url, api_key=WANDB_KEY)
    wandb.teardown()
    assert launch(f"{H200} -- experiment=budget") == 0
    assert hub.jobs[0]["secrets"]["WANDB_API_KEY"] == WANDB_KEY
    assert hub.jobs[0]["environment"] == ({"WANDB_BASE_URL": hub.url} if own_server else {})


@pytest.mark.parametrize(("token", "hours", "lasts"), [(TOKEN, 25, False), (TOKEN, 42, True), ("hf_other", 1, True)])
def test_a_login_must_outlast_the_job(hub, token, hours, lasts):
    from huggingface_hub.utils._auth import _save_token

    _save_token(token, "browser", refresh_token="refresh", expires_at=int(time.time()) + hours * 3600)
    forty_hours = "--flavor h200 --max-cost 200 -- experiment=budget"
    if lasts:
        assert launch(forty_hours) == 0
    else:
        pytest.raises(UserError, launch, forty_hours).match("expires in 25.0 hours.* up to 41.0; run `hf auth login")
        assert not hub.jobs and not any(hub.bucket.iterdir())


def test_a_failed_job_gives_a_failing_status(hub, capsys):
    hub.status = {"stage": "ERROR", "message": "Job timeout"}
    assert [launch(line) for line in (f"{H200} --name a", "status a", "logs a")] == [1, 1, 1]
    assert capsys.readouterr().out.count("ERROR: Job timeout") == 3


def test_a_second_launch_shares_the_folder_but_not_while_the_first_runs(hub):
    hub.status = {"stage": "RUNNING"}
    assert launch(f"{H200} --detach --namespace lab -- experiment=budget seed=1") == 0
    first, name = hub.mounts(), hub.jobs[0]["labels"]["name"]
    again = "--flavor l4x1 --max-cost 5 --detach --namespace lab -- seed=1 experiment=budget train.steps=300"
    with pytest.raises(UserError, match="still running"):
        launch(again)
    assert [launch(f"{action} {name} --namespace lab") for action in ("status", "cancel", "status")] == [0, 0, 1]
    launch(again)
    assert hub.mounts()["/tether/outputs"] == first["/tether/outputs"]
    assert [volume["readOnly"] for volume in hub.jobs[1]["volumes"]] == [True, False]
    assert launch(f"status {name} --namespace lab") == 0  # the later job


def test_fetch_brings_results_and_on_request_checkpoints(hub):
    with pytest.raises(UserError, match="there is nothing in"):
        launch("fetch a")
    run = hub.bucket / "tether/a/outputs/a/seed=0"
    write({run / "results.json": "{}", run / "model/weights": "w", run / "checkpoints/step-1/state": "s"})
    assert [launch("fetch a"), launch("fetch a"), launch("fetch a --checkpoints --out all")] == [0, 0, 0]
    assert Path("outputs/a/seed=0/model/weights").read_text() == "w"
    assert not Path("outputs/a/seed=0/checkpoints").exists() and Path("all/seed=0/checkpoints/step-1/state").exists()


def test_several_gpus_become_ranks_or_jobs_side_by_side(hub):
    launch("--flavor h200x4 --max-cost 20")
    launch("--flavor h200x4 --max-cost 20 -- -m seed=0,1,2")
    single, sweep = hub.jobs
    assert "--ranks=4" in single["command"] and "--ranks=4" not in sweep["command"]
    assert compose_jobs(trainer_arguments(sweep))[0].sweep.parallel == 4
    assert single["timeoutSeconds"] == sweep["timeoutSeconds"]


def test_swept_paths_are_shipped_and_found_again(hub, tmp_path, monkeypatch):
    write({"a.jsonl": "a", tmp_path / "far away/b.jsonl": "b", "run/model/config.json": "{}", "run/model/.env": "x"})
    overrides = [f"data.path=a.jsonl,'{tmp_path}/far away/b.jsonl'", f"model.name=me/base,{Path.cwd()}/run/model"]
    cli.run([*H200.split(), "--", "-m", *overrides])
    shutil.rmtree(tmp_path / "far away")
    monkeypatch.chdir(hub.mounts()["/tether/inputs"] / "files/work")
    found = [(Path(c.data.path).read_text(), c.model.name) for c in compose_jobs(trainer_arguments(hub.jobs[0]))]
    assert sorted(found) == [("a", "me/base"), ("a", "run/model"), ("b", "me/base"), ("b", "run/model")]
    assert os.listdir("run/model") == ["config.json"]


def test_a_primary_config_of_ones_own_is_shipped_and_names_the_launch(hub):
    write(
        {"own/mine.yaml": "defaults: [config, size: small, _self_]", "own/size/small.yaml": "# @package _global_\n{}"}
    )
    launch(f"{H200} -- -cp own -cn mine")
    launch(H200)
    assert trainer_arguments(hub.jobs[0]) == ["--config-path=own", "--config-name=mine"]
    assert list(hub.bucket.rglob("files/own/size/small.yaml"))
    assert len({word for job in hub.jobs for word in job["command"] if word.startswith("--output=")}) == 2


def test_code_that_is_named_by_file_is_shipped_with_its_neighbours(hub):
    code = {"rewards.py": REWARD, "helper.py": "size = len", "check.py": "def right(completion): ..."}
    code |= {"sub/evaluation.py": "from beside import look", "sub/beside.py": 'def look() -> str:\n    """Look."""'}
    write(code | {"sub/private.py": ""})
    keys = "reward.functions=[rewards.py:longer] data.verifier=check.right rollout.tools=[sub/evaluation.py:look]"
    launch(f"{H200} -- {keys}")
    shipped = hub.mounts()["/tether/inputs"] / "files"
    assert {file.relative_to(shipped).as_posix() for file in shipped.rglob("*.py")} == set(code)


def test_an_import_that_the_job_may_lack_is_pointed_out(hub, caplog):
    write({"judge.py": "import yaml, pytest, json\ndef score(**_): ..."})
    launch(f"{H200} --dry-run -- reward.functions=[judge.score]")
    assert [record.args for record in caplog.records if record.levelname != "DEBUG"] == [("pytest",)]


REFUSED = {
    f"{H200} -- optim.lrr=1": "did you mean optim.lr",
    f"{H200} -- data.path=gone.jsonl": "there is no file",
    f"{H200} -- reward.functions=[gone.score]": "gone",
    f"{H200} -- method._target_=gone.Method": "method._target_: cannot import gone",
    f"{H200} -- reward.verifier=gone.py:check": "reward.verifier: there is no file gone.py",
    f"{H200} -- reward.functions=[{ROOT}/examples/my_rewards.py:shows_working]": "name the file as ../",
    f"{H200} -- checkpoint.models=best checkpoint.best_by=reward": "not measured",
    f"{H200} -- hardware=cpu": "idle",
    f"{H200} -- -m seed=0,1 sweep.parallel=2": "has 1 GPU",
    f"{H200} -- -m hydra/launcher=joblib": "leave out hydra/launcher",
    f"{H200} -- --info": "need no job",
    f"{H200} experiment=budget": "go after --",
    "--flavor l4x4 --max-cost 2 -- experiment=dppo_activation": "uses one GPU",
    f"{H200} --name ../a": "cannot name a launch",
    f"{H200} --include gone": "--include",
    f"{H200} --with ./here": "--with takes",
    f"{H200} --secret KEY=hunter2": "^--secret takes the name of an environment variable, not NAME=VALUE$",
    "--flavor h100 --max-cost 2": "did you mean h200",
    "--flavor cpu-basic --max-cost 2 -- hardware=h100": "has no GPU",
    "--flavor t4-small --max-cost 2 -- hardware=h100": "neither bf16",
    "--flavor h200 --max-cost 0.1": "too little",
    "--flavor h200 --max-cost inf": "--max-cost",
    "--flavor h200": "--max-cost",
    "status nobody": "no job named nobody",
}


@pytest.mark.parametrize("line", REFUSED)
def test_a_mistake_costs_nothing(line, hub):
    with pytest.raises(UserError, match=REFUSED[line]):
        launch(line)
    assert not [route for route in hub.requests if route.startswith("POST")]


def test_the_hubs_refusals_are_one_line(hub, monkeypatch):
    hub.refuse = "POST /api/jobs"
    with pytest.raises(UserError, match="answered 403 Not allowed"):
        launch(H200)
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    with pytest.raises(UserError, match="answered 401"):
        launch(H200)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UserError, match="hf auth login"):
        launch(H200)


def test_a_run_that_passes_its_deadline_is_told_to_save(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert run_until([sys.executable, "-c", "import time; time.sleep(60)"], tmp_path, time.time()) == 128 + 15


def test_the_submitted_command_runs_from_the_shipped_files(hub, tmp_path):
    """The short case: the dependencies are borrowed, and a recorder stands in for training."""
    write(
        {"mine/my_reward.py": REWARD, "helper.py": "size = len", "private.txt": "no", tmp_path / "d/é 1.jsonl": "rows"}
    )
    write({"mine/experiment/e.yaml": "# @package _global_\nreward: {functions: [my_reward.longer]}"})
    cli.run([*H200.split(), "--name=a", "--", "-cd", "mine", "experiment=e", f"data.path={tmp_path}/d/é 1.jsonl"])
    assert not list(hub.bucket.rglob("private.txt"))
    for folder in ("d", "work/mine"):
        shutil.rmtree(tmp_path / folder)

    borrowed = os.pathsep.join([str(ROOT / "tests/entry/stand_in"), sysconfig.get_path("purelib")])
    before = time.time()
    done = hub.run_last_job(PYTHONPATH=borrowed, PIP_NO_INDEX="1", PIP_NO_DEPS="1")
    assert done.returncode == 0, done.stderr
    seen = json.loads((hub.mounts()["/tether/outputs"] / "a/seen.json").read_text())
    assert seen["data"] == "rows" and seen["modules"][0].endswith("files/work/mine/my_reward.py")
    assert not seen["trainer"].startswith(str(ROOT))
    assert before - 1 <= seen["config"]["train"]["deadline"] - (23 * 60 - 69) <= time.time() + 1


@pytest.mark.slow
def test_the_submitted_command_installs_trains_and_resumes(hub, tmp_path):
    from tests.tiny import make_model

    rows = "".join(json.dumps({"problem": f"What is {n} + 1?", "answer": n + 1}) + "\n" for n in range(8))
    write({"sums.jsonl": rows, "my_reward.py": REWARD, "helper.py": "size = len"})
    overrides = ["experiment=quickstart", *shrunk(make_model(tmp_path / "tiny")), "data.path=sums.jsonl"]
    overrides.append("reward.functions=[my_reward.longer]")
    histories = []
    for steps in (2, 3):
        cli.run(["--flavor=cpu-basic", "--max-cost=0.05", "--name=a", "--", *overrides, f"train.steps={steps}"])
        done = hub.run_last_job()
        assert done.returncode == 0, done.stdout + done.stderr
        launch("fetch a")
        results = json.loads(Path("outputs/a/results.json").read_text())
        assert (results["finished"], results["step"]) == (True, steps)
        histories.append(Path("outputs/a/metrics.jsonl").read_text().splitlines())
    assert histories[1][:2] == histories[0] and "reward/longer" in histories[1][2]  # equal timings: not run again
