"""A run inside a user's program, a thread or a notebook."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import trainer
from tests.core.test_ranks import TORCHRUN, launch
from tests.entry.support import shrunk
from tests.parts import arguments, assert_same_run, letters, run
from trainer.system import watchdog

ROOT = Path(__file__).parents[2]


def python(code, *words, cwd=ROOT):
    environment = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "PATH": os.environ["PATH"]}
    return subprocess.run(
        [sys.executable, "-c", code, *words], cwd=cwd, env=environment, capture_output=True, text=True
    )


def test_the_public_names_are_documented_and_import_nothing_heavy():
    code = "import sys, trainer; assert 'trainer.api' not in sys.modules; from trainer import *; print(*sys.modules)"
    done = python(code)
    assert done.returncode == 0 and not {"torch", "hydra", "datasets", "transformers"} & set(done.stdout.split())
    assert python("import trainer; trainer.methods.GSPO").returncode == 0
    table = (ROOT / "docs/api.md").read_text().partition("## What is public")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| `(\w+)", table, re.M)) == sorted(trainer.__all__)


@pytest.mark.slow
def test_off_the_main_thread_and_inside_an_event_loop(tiny, tmp_path):
    async def reward(completions):
        await asyncio.sleep(0)
        return letters(completions)

    async def cell(folder):
        return trainer.train(trainer.load_config(*arguments(model, tmp_path / folder)), rewards={"letters": reward})

    model = tiny()  # Two threads would each make their own, from one random generator.
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda folder: asyncio.run(cell(folder)), "ab")
    assert_same_run(first.folder, second.folder)
    assert_same_run(first.folder, run(tiny(), tmp_path / "c"))


def test_ctrl_c_breaks_off_an_async_hang_saves_and_reaches_the_caller(tiny, tmp_path, monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    monkeypatch.setattr(watchdog, "GRACE", 0.0)
    monkeypatch.setattr(watchdog, "PATIENCE", 0.0)  # the command line would now end the process
    seen = []

    async def reward(completions):
        if len(seen) == 1:
            seen.append(os.kill(os.getpid(), signal.SIGINT))
            await asyncio.sleep(600)
        return letters(completions)

    async def cell():
        return trainer.train(config, rewards=reward, on_step=seen.append)

    config, loop = trainer.load_config(*arguments(tiny(), tmp_path)), asyncio.new_event_loop()
    with pytest.raises(KeyboardInterrupt):
        loop.run_until_complete(cell())
    assert (tmp_path / "checkpoints/step-1").is_dir()
    assert loop.run_until_complete(cell()).results["finished"] and seen[-1]["step"] == 2
    loop.close()


PROGRAM = """
import gc, logging, os, random, signal, sys, threading
import numpy, torch, transformers, trainer
from accelerate import Accelerator
from accelerate.state import PartialState
from trainer.model.policy import Policy

def state():
    loggers = map(logging.getLogger, ("", "trainer", "rewards", "evaluation", "bitsandbytes.backends"))
    return {
        "logging": [(one.level, [*one.handlers], one.propagate) for one in loggers],
        "signals": [*map(signal.getsignal, signal.valid_signals()), signal.set_wakeup_fd(-1)],
        "environment": dict(os.environ),
        "path": [*sys.path],
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "bars": transformers.utils.logging.is_progress_bar_enabled(),
        "accelerate": dict(PartialState._shared_state),
        "threads": [thread.name for thread in threading.enumerate() if thread.name in ("grader", "watchdog")],
        "models": sum(type(one) is Policy for one in gc.get_objects()),
    }

# Only SymPy, in a worker process, can compare an answer with this gold.
rows = [{"problem": f"{n}?", "answer": "x^2+1"} for n in range(4)]
for precision in ("fp32", "bf16", "fp16"):
    before = state()
    config = trainer.load_config(*sys.argv[1:], f"hardware.precision={precision}", "reward.answer=last_number")
    result = trainer.train(config, data=rows)
    assert f"precision: {precision}" in (result.folder / "config.yaml").read_text().partition("run:")[2]
    assert not (changed := {key: now for key, now in state().items() if now != before[key]}), changed
    Accelerator(cpu=True, mixed_precision="bf16")
trainer.train(config, on_step=lambda _: os.kill(os.getpid(), signal.SIGTERM))
"""


@pytest.mark.slow
def test_three_precisions_in_one_process_leave_it_as_it_was(tiny, tmp_path):
    done = python(PROGRAM, *arguments(tiny(), "null"), cwd=tmp_path)
    assert done.returncode == -signal.SIGTERM, done.stderr[-3000:]
    assert done.stderr.count("step 2/2") == 3 and "Stopped after step 1" in done.stderr
    assert "\r" not in done.stderr and "%|" not in done.stderr  # no progress bars
    assert len(list(tmp_path.glob("outputs/*/*/checkpoints"))) == 4


RANKS = """
import json, os, sys, trainer
from tests.parts import letters

config, seen = trainer.load_config(*sys.argv[1:]), []
done = [trainer.train(config, rewards=lambda completions: letters(completions), on_step=seen.append) for _ in "ab"]
with open(os.environ["RANK"], "w") as file:
    json.dump([len(seen), [[str(one.folder), one.results["finished"]] for one in done]], file)
"""


@pytest.mark.slow
def test_twice_on_two_ranks(tiny, tmp_path):
    (tmp_path / "script.py").write_text(RANKS)
    done = launch([*TORCHRUN, "script.py", *arguments(tiny(), "null")], cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    (calls, runs), other = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert calls == 4 and other == [0, runs] and all(finished for _, finished in runs)
    assert_same_run(*(folder for folder, _ in runs))


@pytest.mark.slow
def test_the_example_in_the_docs(tiny, tmp_path):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)[0]
    done = python(code.replace('"experiment=quickstart"', f'"experiment=quickstart", *{shrunk(tiny())}'), cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    assert len(list(tmp_path.glob("outputs/*/*/report.html"))) == 2


@pytest.mark.slow
def test_the_notebook_trains_and_shows_the_report(tiny, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", as_version=4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += f"\noverrides += {shrunk(tiny())}"
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    shown = notebook.cells[-1].outputs[-1].data["text/html"]
    assert "Pass@1" in shown and "reward/lambda" in next(tmp_path.glob("outputs/*/*/metrics.jsonl")).read_text()
    assert "step 2/2" in "".join(
        output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ())
    )
