"""Two nodes under torchrun: two agents on loopback, each with one rank and a working folder of its own."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.lag.support import UNEVEN
from tests.parts import SMALL_EVAL, arguments, assert_same_run, letters, metrics, results

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow
KEYS = [
    *(*SMALL_EVAL, *UNEVEN, "train.steps=6", "checkpoint.every=2"),
    "reward.functions=[tests.core.test_nodes.pulls_the_plug]",
]


def pulls_the_plug(completions, trainer_state, **_):
    """On the node that is doomed, kill the agent and the rank in the middle of the fourth step."""
    if os.environ["DOOMED"] == os.environ["GROUP_RANK"] and trainer_state.global_step == 3:
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    return letters(completions)


@pytest.fixture
def nodes(tmp_path):
    """`nodes(program)` runs it on both nodes, and returns each agent's exit status and output."""
    folders = [tmp_path / f"node-{node}" for node in range(2)]
    for folder in folders:
        folder.mkdir()

    def launch(*program, doomed=None):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            meeting = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
        environment["DOOMED"] = str(doomed)
        agents = []
        try:
            for node, folder in enumerate(folders):
                torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"]
                with (folder / "log").open("w") as log:
                    command = [*torchrun, *meeting, *program]
                    agents.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log))
            statuses = [agent.wait(300) for agent in agents]
        finally:
            for agent in agents:
                if agent.poll() is None:
                    with suppress(psutil.NoSuchProcess):
                        for process in [*psutil.Process(agent.pid).children(recursive=True), agent]:
                            process.kill()
        return statuses, [(folder / "log").read_text() for folder in folders]

    launch.folders = folders
    return launch


@pytest.mark.parametrize(("strategy", "doomed", "lag"), [("ddp", 1, 0), ("ddp", 1, 2), ("fsdp2", 0, 2)])
def test_a_run_that_loses_a_node_resumes_to_the_unbroken_one(nodes, tiny, tmp_path, strategy, doomed, lag):
    def train(folder, **options):
        keys = arguments(tiny("qwen2"), folder, *KEYS, f"hardware.strategy={strategy}", f"rollout.max_lag={lag}")
        return nodes("-m", "trainer", *keys, **options)

    statuses, logs = train(whole := tmp_path / "whole")
    assert statuses == [0, 0], logs
    assert all(row["updates"] for row in metrics(whole)) and "ranks: 2" in (whole / "config.yaml").read_text()
    assert not lag or metrics(whole)[3]["lag_max"] > 0, "no work is in flight when the node is lost"

    statuses, logs = train(broken := tmp_path / "broken", doomed=doomed)
    assert statuses[doomed] == -signal.SIGKILL and statuses[1 - doomed] != 0 and len(metrics(broken)) == 3, logs

    statuses, logs = train(broken)
    # A rank 0 that lives on saves the last whole step. Otherwise the run goes back to its checkpoint.
    assert statuses == [0, 0] and f"Resuming after step {3 if doomed else 2}" in logs[0], logs
    assert_same_run(broken, whole)
    assert results(broken) == results(whole) and not list(broken.glob(".nodes-*"))
    assert (broken / "eval/step-6/samples.jsonl").read_text() == (whole / "eval/step-6/samples.jsonl").read_text()


# One launch tries every case, since starting the ranks is what takes time.
CASES = """
import os, sys
import trainer
from rewards.errors import UserError

NODE = int(os.environ["GROUP_RANK"])

def attempt(name, *keys, folder=None, **objects):
    given = {key.split("=")[0]: key for key in [*sys.argv[1:], f"output_dir=../{name}", *keys]}
    config = trainer.load_config(*given.values())
    config.output_dir = folder or config.output_dir
    try:
        trainer.train(config, **objects)
        print(f"{name}: ran")
    except UserError as error:
        print(f"{name}: {error}")

if __name__ == "__main__":
    attempt("disk", folder="/proc/self/cwd/run")  # Each node finds a folder of its own under this one path.
    attempt("keys", f"seed={NODE}")
    attempt("weights", "model.name=other")
    attempt("data", "data.path=other.csv")
    sys.path.append(os.getcwd())
    attempt("code", rewards=__import__("own").score)
    attempt("copies", "model.name=same", "data.path=same.csv", f"hardware.sample_rows={4 + NODE}")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_nodes_that_differ_or_share_no_disk_are_refused_on_both(nodes, tiny, tmp_path):
    for node, folder in enumerate(nodes.folders):
        shutil.copytree(tiny("qwen2"), folder / "same")
        shutil.copytree(tiny("qwen2", intermediate_size=40 + 8 * node), folder / "other")
        (folder / "own.py").write_text(f"def score(completions, **_):\n    return [{node}] * len(completions)\n")
        for name, last in (("same", 6), ("other", 6 + node)):
            (folder / f"{name}.csv").write_text(f"problem,answer\n1+1?,2\n2+2?,4\n3?,3\n{last}?,{last}\n")
    (tmp_path / "cases.py").write_text(CASES)
    statuses, logs = nodes(tmp_path / "cases.py", *arguments(tiny("qwen2"), "unused"))
    assert statuses == [0, 0], logs
    for log in logs:
        assert "disk: rank 1 cannot write to the /proc/self/cwd/run of rank 0; put output_dir on a filesystem" in log
        assert "keys: the nodes of ranks 0 and 1 differ in seed" in log
        assert "weights: the nodes of ranks 0 and 1 differ in the weights of model.name. " in log
        assert "data: the nodes of ranks 0 and 1 differ in the content of data. " in log
        assert "code: the nodes of ranks 0 and 1 differ in the code or data of" in log
        assert "copies: ran" in log
    assert [file.name for file in (nodes.folders[0] / "run").iterdir() if file.name != ".lock"] == []
