"""SmolLM2 behind `transformers serve`, on loopback. It needs `pip install 'transformers[serving]'`."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest

from evaluation.files.runs import load_run
from evaluation.stats.comparison import compare
from tests.parts import results, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def url(real_135m):
    for package in ("openai", "fastapi", "uvicorn"):
        pytest.importorskip(package)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(real_135m), "--device=cpu"]
    command += ["--dtype=float32", "--host=127.0.0.1", f"--port={port}"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with subprocess.Popen(command, env=os.environ | offline) as server:
        try:
            for _ in range(360):
                assert server.poll() is None, "the server did not start"
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def samples(folder):
    rows = map(json.loads, (folder / "eval/step-0/samples.jsonl").read_text().splitlines())
    return [(row["completion"], row["correct"], row["truncated"], row["tokens"]) for row in rows]


@pytest.mark.parametrize("style", ["chat", "raw"])
def test_greedy_samples_are_those_of_the_loaded_model(url, real_135m, tmp_path, style):
    keys = ["command=evaluate", "eval=arithmetic", "eval.limit=4", "eval.samples=1", "eval.temperature=0"]
    keys += ["eval.max_new_tokens=24", f"prompt={style}", "prompt.system=null", "reward.answer=last_number"]
    served = run(real_135m, tmp_path / "served", *keys, f"endpoint.url={url}", "endpoint.concurrency=2")
    local = run(real_135m, tmp_path / "local", *keys)
    assert samples(served) == samples(local)
    assert compare([load_run(served), load_run(local)]).pairs


def test_the_score_in_a_real_reply_is_read(url, real_135m, tiny, tmp_path):
    keys = ["command=evaluate", "eval=arithmetic", "eval.limit=3", "eval.samples=1", "eval.max_new_tokens=4"]
    keys += ["eval.verifier=none", "reward.functions=[rewards.judge]", f"judge.url={url}", f"judge.model={real_135m}"]
    keys += ["judge.max_new_tokens=48", "judge.unreadable=skip"]
    keys += ["judge.prompt='Repeat this exactly: Score: 7{{ completion[:0] }}'"]
    assert results(run(tiny(), tmp_path, *keys))["Reward"] == pytest.approx(0.7)
