"""The real wandb client, offline or against a loopback server."""

import gzip
import json
import logging
import os
import struct
import subprocess
import sys
import threading
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rewards.errors import UserError
from trainer.config import Config, KLConfig, ModelConfig, WandbConfig
from trainer.runs import tracking
from trainer.runs.tracking import WandbTracker, choose_mode

KEY = "0123456789" * 4


class Handler(BaseHTTPRequestHandler):
    """Enough of wandb's server to open, resume and finish a run. `state` is "up", "down" (503) or "hung"."""

    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.state == "hung":
            server.released.wait()
            return
        if server.state == "down":
            self.send_error(503)
            return
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        request = json.loads(body) if body.startswith(b"{") else {}
        query, variables, data = request.get("query", ""), request.get("variables") or {}, {}
        if "upsertBucket" in query:
            run = server.runs.setdefault(variables["name"], {})
            run.update({key: value for key, value in variables.items() if value is not None})
            project = {"id": "p", "name": run["project"], "entity": {"id": "e", "name": "team"}}
            data = {"upsertBucket": {"bucket": {"id": "b", "name": run["name"], "project": project}, "inserted": True}}
        elif "RunResumeStatus" in query and (run := server.runs.get(variables["name"])):
            bucket = {
                "id": "b",
                "name": run["name"],
                "tags": run.get("tags", []),
                "config": "{}",
                "summaryMetrics": "{}",
            }
            bucket |= {"historyTail": "[]", "eventsTail": "[]", "wandbConfig": '{"t": 1}'}
            bucket |= {"historyLineCount": 0, "eventsLineCount": 0, "logLineCount": 0}
            data = {
                "model": {"id": "p", "name": run["project"], "entity": {"id": "e", "name": "team"}, "bucket": bucket}
            }
        elif "createRunFiles" in query:
            url = f"http://127.0.0.1:{server.server_port}/file"
            files = [{"name": name, "uploadUrl": url} for name in variables["files"]]
            data = {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
        elif lines := request.get("files", {}).get("wandb-history.jsonl"):
            server.history += map(json.loads, lines["content"])
        reply = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_PUT = do_POST

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Every test gets an empty home, and a client that knows of no host but this server."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.state, server.runs, server.history, server.released = "up", {}, [], threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    for name in list(os.environ):
        if name.startswith(("WANDB_", "XDG_")) or name == "NETRC" or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    settings = {"BASE_URL": url, "ERROR_REPORTING": "false", "X_STATS_COREWEAVE_METADATA_BASE_URL": url}
    settings |= dict.fromkeys(["X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO"], "true")
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("HOME", str(tmp_path))
    yield server
    server.released.set()
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()
    server.shutdown()
    server.server_close()


@pytest.fixture
def wandb():
    return pytest.importorskip("wandb")


def start(folder, method="quatro", **settings):
    config = Config(**settings)
    folder.mkdir(exist_ok=True)
    return WandbTracker(config, asdict(config) | {"run": {"method": method, "hardware": {"precision": "bf16"}}}, folder)


def stored(folder, kind="offline-run"):
    """The records of the one run in a folder, by kind. The file is a LevelDB log in 32 KiB blocks."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()
    (path,) = folder.glob(f"wandb/{kind}-*/*.wandb")
    data, at, pending, records = path.read_bytes(), 7, b"", {}
    while at < len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            record, pending = Record.FromString(pending), b""
            name = record.WhichOneof("record_type")
            records.setdefault(name, []).append(getattr(record, name))
    return records


def history(records):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in records["history"]
    ]


def warnings(caplog):
    return [one.message for one in caplog.records if one.name == tracking.__name__ and one.levelno >= logging.WARNING]


def test_an_offline_run_holds_metrics_config_tags_and_samples(wandb, tmp_path, monkeypatch, caplog, server):
    for name, value in {"MODE": "offline", "PROJECT": "maths", "ENTITY": "team", "TAGS": "mine"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    tracker = start(tmp_path / "run", seed=3, kl=KLConfig(beta=0.1, target=0.02))
    for step, stage in [(1, 1), (2, 1), (3, 2), (2, 1)]:  # the last as after a resume
        tracker.log({"step": step, "stage": stage, "reward": step / 10, "kl": None})
    tracker.log({"step": 2, "Pass@1": 40.0})
    tracker.samples(2, [{"completion": "</script>", "answer": None}, {"completion": "=1+1", "answer": "2", "n": 1}])
    tracker.close()
    tracker.close()

    records = stored(tmp_path / "run")
    run, rows = records["run"][-1], history(records)
    assert (run.project, run.entity, run.display_name) == ("maths", "team", "run")
    assert set(run.tags) == {
        *("mine", "method:quatro", "model:Qwen2.5-Math-1.5B", "precision:bf16"),
        *("seed:3", "kl:adaptive", "stage:1", "stage:2"),
    }
    assert {item.key: json.loads(item.value_json) for item in run.config.update}["kl"]["target"] == 0.02
    assert [(row["step"], row["reward"]) for row in rows[:4]] == [(1, 0.1), (2, 0.2), (3, 0.3), (2, 0.2)]
    assert "kl" not in rows[0] and rows[4]["Pass@1"] == 40
    assert [(metric.glob_name, metric.step_metric) for metric in records["metric"]][0] == ("*", "step")
    (table,) = (tmp_path / "run").glob("wandb/offline-run-*/files/media/table/*.json")
    assert json.loads(table.read_text())["data"] == [["</script>", None, None], ["=1+1", "2", 1]]
    assert records["exit"][0].exit_code == 0
    assert not warnings(caplog) and not server.runs


def test_each_job_of_a_sweep_is_its_own_run_in_one_group(wandb, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "shared")
    monkeypatch.setenv("WANDB_PROJECT", "outranked")
    where = WandbConfig(mode="offline", project="chosen", group="sweep")
    for method, beta in (("quatro", 0.0), ("gspo", 0.1)):
        tracker = start(tmp_path / method, method, wandb=where, kl=KLConfig(beta), model=ModelConfig("m" * 90))
        tracker.log({"step": 1, method: 1})
        tracker.close(failed=method == "gspo")
    first, second = stored(tmp_path / "quatro"), stored(tmp_path / "gspo")
    runs = [first["run"][-1], second["run"][-1]]
    assert runs[0].run_id != runs[1].run_id
    assert [(run.run_group, run.project) for run in runs] == [("sweep", "chosen")] * 2
    assert {"kl:none", "method:quatro"} < set(runs[0].tags) and {"kl:fixed", "method:gspo"} < set(runs[1].tags)
    assert (
        "method:quatro" not in runs[1].tags and "gspo" not in history(first)[0] and "quatro" not in history(second)[0]
    )
    assert [records["exit"][0].exit_code for records in (first, second)] == [0, 1]


def test_an_online_resume_continues_the_same_run(wandb, tmp_path, monkeypatch, server, caplog):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    for stage, steps in ((1, (1, 2)), (2, (2, 3))):
        tracker = start(tmp_path / "run")
        for step in steps:
            tracker.log({"step": step, "stage": stage})
        tracker.close()
    assert not warnings(caplog)
    (run,) = server.runs.values()
    assert run["project"] == "tether" and {"stage:1", "stage:2"} < set(run["tags"])
    assert [row["step"] for row in server.history] == [1, 2, 2, 3]
    assert KEY not in json.dumps(run)


@pytest.mark.parametrize("state", ["down", "hung"])
def test_an_outage_at_the_start_falls_back_to_offline(wandb, tmp_path, monkeypatch, server, caplog, state):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setattr(tracking, "PATIENCE", 1.0)
    server.state = state
    tracker = start(tmp_path / "run")
    for step in range(1, 51):
        tracker.log({"step": step})
    tracker.close()
    assert len(warnings(caplog)) == 1 and "wandb sync" in warnings(caplog)[0] and KEY not in caplog.text
    assert [row["step"] for row in history(stored(tmp_path / "run"))] == list(range(1, 51))


JOB = """
import sys, threading
from trainer.runs import tracking
from trainer.config import Config

tracking.PATIENCE = 3.0
tracker = tracking.WandbTracker(Config(), {"run": {"method": "quatro", "hardware": {"precision": "fp32"}}}, sys.argv[1])
opened = threading.Event()
tracker._send(lambda run: opened.set())
print(opened.wait(60), flush=True)
input()
for step in range(1, 51):
    tracker.log({"step": step})
    tracker.samples(step, [{"completion": "4"}])
tracker.close()
"""


@pytest.mark.parametrize("state", ["down", pytest.param("hung", marks=pytest.mark.slow)])
def test_an_outage_in_mid_run_loses_no_row_and_the_job_still_exits(wandb, tmp_path, monkeypatch, server, state):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    job = subprocess.Popen([sys.executable, "-c", JOB, tmp_path], text=True, **pipes)
    try:
        assert job.stdout.readline() == "True\n" and server.runs
        server.state = state
        _, errors = job.communicate("\n", timeout=90)
    finally:
        job.kill()
    assert job.returncode == 0
    assert errors.count("wandb failed") == 1 and "Traceback" not in errors and "503" not in errors
    assert [row["step"] for row in history(stored(tmp_path, "run"))] == list(range(1, 51))


def test_training_goes_on_while_the_client_is_stuck(wandb, tmp_path, monkeypatch, caplog):
    release, ended = threading.Event(), threading.Event()

    def stuck(**arguments):
        release.wait(60)
        ended.set()
        raise ConnectionError("no route")

    monkeypatch.setattr(wandb, "init", stuck)
    tracker = start(tmp_path / "run", wandb=WandbConfig("offline"))
    tracker.log({"step": 1})
    tracker.samples(1, [{"completion": "4"}])
    assert not ended.is_set()
    release.set()
    tracker.close()
    assert len(warnings(caplog)) == 1 and "no route" in warnings(caplog)[0]


def test_without_a_login_nothing_is_printed_or_written(tmp_path):
    script = (
        "import sys; from trainer.config import Config; from trainer.runs.tracking import WandbTracker\n"
        "tracker = WandbTracker(Config(), {}, sys.argv[1])\n"
        "tracker.log({'step': 1, 'stage': 1}); tracker.samples(1, [{'a': 1}]); tracker.close()"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], stdin=subprocess.DEVNULL, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert not list(tmp_path.iterdir())


def test_online_without_a_login_goes_offline_and_says_so(wandb, caplog):
    assert choose_mode(Config(wandb=WandbConfig("online"))) == "offline"
    assert "wandb login" in warnings(caplog)[0]


def test_a_login_is_found_where_wandb_keeps_it(wandb, tmp_path, server):
    netrc = tmp_path / ".netrc"
    for text in ("machine elsewhere.invalid login user password x", "not a netrc file"):
        netrc.write_text(text)
        assert choose_mode(Config()) == "disabled"
    netrc.unlink()
    wandb.login(key=KEY, verify=False)
    os.environ.pop("WANDB_API_KEY", None)
    assert choose_mode(Config()) is None
    assert choose_mode(Config(wandb=WandbConfig("disabled"))) == "disabled"


@pytest.mark.parametrize("own_server", [False, True])
def test_a_fresh_login_is_found_without_any_variable(wandb, monkeypatch, own_server):
    url = os.environ["WANDB_BASE_URL"]
    monkeypatch.delenv("WANDB_BASE_URL")
    if own_server:
        wandb.login(key=KEY, host=url, verify=False)
    else:  # This is the part of a login that writes the file, and it contacts no server.
        wandb.sdk.lib.wbauth.write_netrc_auth(host=wandb.Settings().base_url, api_key=KEY)
    wandb.teardown()
    assert not {"WANDB_API_KEY", "WANDB_BASE_URL"} & os.environ.keys() and choose_mode(Config()) is None


def test_a_malformed_key_is_reported_but_not_shown(wandb, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_API_KEY", "too-short")
    assert choose_mode(Config()) == "disabled"
    assert "wandb login" in caplog.text and "too-short" not in caplog.text


def test_the_config_outranks_the_environment_and_bad_modes_are_named(wandb, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert choose_mode(Config(wandb=WandbConfig("offline"))) == "offline"
    monkeypatch.setenv("WANDB_MODE", "ofline")
    with pytest.raises(UserError, match="WANDB_MODE=ofline.*offline"):
        choose_mode(Config())


def test_wandb_must_be_installed_only_when_it_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    assert choose_mode(Config()) == "disabled"
    with pytest.raises(UserError, match="wandb.mode=offline needs wandb.*pip install"):
        start(tmp_path / "run", wandb=WandbConfig("offline"))
