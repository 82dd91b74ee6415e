"""The real Hub clients against a Hub on the loopback interface."""

import hashlib
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

from rewards.errors import UserError
from tests.tiny import make_model
from trainer.config import AdapterConfig, DataConfig, ModelConfig
from trainer.data import load_problems
from trainer.model import describe_model, export_model, load_model

COMMIT = "a" * 40
SET = {
    "README.md": b"Sums",
    "train.jsonl": b'{"question": "1+1?", "answer": "So\\n#### 2"}\n{"question": "2+2?", "answer": "So\\n#### 4"}\n',
}


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command} {path}"
        fault = hub.faults.pop(0) if hub.faults and hub.where in request and "me/it" in path else None
        if fault == "drop":
            return None
        if fault not in (None, "cut"):
            return self.send(fault[0], b"{}", {"X-Error-Code": fault[1], **dict(fault[2:])})
        if "/resolve/" in path:
            body = hub.files.get(path.split("/resolve/")[1].split("/", 1)[1])
            if body is None:
                return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
            return self.send(200, body, {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, cut=fault == "cut")
        tree = [{"type": "file", "path": name, "size": len(body), "oid": "0"} for name, body in hub.files.items()]
        if "/paths-info/" in path:
            return self.send(200, b"[]")
        if "/tree/" in path:
            if path.split("/tree/")[1].count("/"):
                return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
            return self.send(200, json.dumps(tree).encode())
        info = {"id": "me/it", "sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}
        return self.send(200, json.dumps(info).encode())

    do_GET = do_HEAD = do_POST = answer

    def send(self, status, body, headers=None, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.faults, server.where, server.waits = SET, [], "", []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url, resolve = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

    def only_our_server(host, port, *args, **kwargs):
        assert (host, port) == server.server_address
        return resolve(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_our_server)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(time, "sleep", server.waits.append)
    for module, name, value in [
        (constants, "ENDPOINT", url),
        (constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"),
        (constants, "HF_HUB_CACHE", str(tmp_path / "hub")),
        (constants, "HF_HUB_OFFLINE", False),
        (constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
        (constants, "HF_HUB_DISABLE_TELEMETRY", True),
        (datasets.config, "HF_ENDPOINT", url),
        (datasets.config, "HF_HUB_OFFLINE", False),
        (datasets.config, "HF_DATASETS_CACHE", tmp_path / "sets"),
        (datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads"),
        (datasets.config, "USE_PARQUET_EXPORT", False),
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
    ]:
        monkeypatch.setattr(module, name, value)
    huggingface_hub.close_session()
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def model_files(tmp_path_factory):
    return {file.name: file.read_bytes() for file in make_model(tmp_path_factory.mktemp("model"), "qwen2").iterdir()}


def get_set():
    assert [problem.gold for problem in load_problems(DataConfig(name="me/it"), "data")] == ["2", "4"]


def get_model(adapter="none"):
    info = describe_model(ModelConfig("me/it"))
    assert info.tokenizer.chat_template and len(info.stop_ids) == 2
    return info, load_model(ModelConfig("me/it"), AdapterConfig(adapter), frozen_dtype=torch.float32, device="cpu")


@pytest.fixture(params=["data", "model"])
def get(request, hub, model_files):
    hub.files = SET if request.param == "data" else model_files
    return get_set if request.param == "data" else get_model


PASSING = pytest.mark.parametrize("fault", [(429, ""), (503, ""), "drop"], ids=["429", "503", "drop"])


@PASSING
@pytest.mark.parametrize("where", ["/api/", "/tree/", "/resolve/"])
def test_passing_faults_are_outlasted(hub, get, fault, where):
    hub.where, hub.faults = where, [fault] * 3
    get()
    assert not hub.faults


@pytest.mark.parametrize("fault", [(503, ""), "cut"], ids=["503", "cut"])
@pytest.mark.parametrize("file", ["chat_template.jinja", "model.safetensors", "train.jsonl"])
def test_a_failing_file_is_never_taken_for_absent(hub, model_files, file, fault):
    hub.files = SET if file in SET else model_files
    hub.where = f"GET {'/datasets' * (file in SET)}/me/it/resolve/{COMMIT}/{file}"
    hub.faults = [fault] * (3 if fault == "cut" else 4)
    get_set() if file in SET else get_model()
    assert not hub.faults


@pytest.mark.parametrize("header", [("RateLimit", '"api";r=0;t=280'), ("Retry-After", "280")], ids=lambda pair: pair[0])
@pytest.mark.parametrize("where", ["/api/", "/tree/", "/resolve/"])
def test_a_rate_limit_is_waited_out(hub, get, monkeypatch, header, where):
    def sleep(seconds):
        hub.waits.append(seconds)
        if sum(hub.waits) >= 280:
            hub.faults.clear()

    monkeypatch.setattr(time, "sleep", sleep)
    hub.where, hub.faults = where, [(429, "", header)] * 1000
    get()
    assert max(hub.waits) == 281  # Files are fetched side by side, and each may wait.


def test_a_wait_of_hours_is_left_to_the_user(hub, model_files):
    hub.files, hub.where, hub.faults = model_files, "/api/", [(429, "", ("Retry-After", "7200"))] * 1000
    with pytest.raises(UserError, match="asks to wait 7201 s"):
        get_model()


@PASSING
def test_an_outage_ends_in_one_line(hub, get, fault):
    hub.faults = [fault] * 1000
    with pytest.raises(UserError, match=r"name=me/it: the Hub could not be reached[^\n]*$"):
        get()
    assert 30 < sum(hub.waits) < 300


@pytest.mark.parametrize(
    "fault, remedy",
    [
        ((401, ""), "hf auth login"),
        ((401, "GatedRepo"), "accept its terms"),
        ((403, "GatedRepo"), "accept its terms"),
        ((404, "RepoNotFound"), "check the name"),
        ((404, "RevisionNotFound"), "no such revision"),
    ],
)
def test_lasting_faults_fail_at_once(hub, get, fault, remedy):
    hub.faults = [fault] * 1000
    with pytest.raises(UserError, match=f"name=me/it: .*{remedy}"):
        get()
    assert not hub.waits


def test_gated_model_whose_listing_is_public(hub, model_files):
    hub.files, hub.where, hub.faults = model_files, "/resolve/", [(403, "GatedRepo")] * 1000
    with pytest.raises(UserError, match="accept its terms"):
        get_model()
    assert not hub.waits


def test_the_cache_serves_in_an_outage(hub, get):
    get()
    hub.faults = [(503, "")] * 1000
    get()


@PASSING
@pytest.mark.parametrize("lacking", ["tokenizer", "chat_template"])
def test_a_half_filled_cache_is_not_taken_for_the_model(hub, model_files, fault, lacking):
    hub.files = model_files
    for file in model_files:
        if not file.startswith(("model", lacking)):
            huggingface_hub.hf_hub_download("me/it", file)
    hub.where, hub.faults = "/tree/", [fault] * 8  # more than the client outlasts by itself
    info, _ = get_model()
    assert {file.name for file in info.sources[0].folder.iterdir()} == set(model_files)


@pytest.mark.parametrize("offline", [False, True])
def test_a_cache_that_another_program_filled_serves_without_a_listing(hub, model_files, monkeypatch, offline):
    hub.files = model_files
    for file in model_files:
        huggingface_hub.hf_hub_download("me/it", file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    hub.where, hub.faults = "/tree/", [(404, "")] * 1000
    get_model()
    assert not hub.waits


def test_offline_without_a_copy(get, hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        get()
    assert not hub.waits


@pytest.mark.parametrize("keys", [{"split": "dev"}, {"subset": "other"}])
def test_wrong_split_or_subset(hub, keys):
    with pytest.raises(UserError, match="eval.subset and eval.split"):
        load_problems(DataConfig(name="me/it", **keys), "eval")


def test_adapter_pins_its_base(hub, model_files, tmp_path):
    hub.files = model_files
    info, model = get_model("lora")
    hub.faults = [(503, "")] * 1000  # an export must not depend on the Hub
    weights = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    export_model(model, info, AdapterConfig("lora"), weights, tmp_path / "run")
    saved = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["revision"]) == ("me/it", COMMIT)
    assert len(hub.faults) == 1000


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": b"problem,answer\na,025\nb,NA\n", "test.csv": b"problem,answer\nc,1\n"},
        {"train.jsonl": b'{"problem": "a", "answer": "025"}\n{"problem": "b", "answer": "NA"}\n'},
    ],
    ids=["csv", "jsonl"],
)
def test_text_stays_text_on_the_hub_and_offline(hub, monkeypatch, caplog, files):
    hub.files = files
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", offline)
        assert [problem.gold for problem in load_problems(DataConfig(name="me/it"), "data")] == ["025", "NA"]
    assert "guessed" not in caplog.text
