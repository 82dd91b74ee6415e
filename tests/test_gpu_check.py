"""`make gpu-check` and the benchmarks behind it, on a CPU. No test asserts a speed."""

import os
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks import backend, check, resume
from benchmarks.check import Part
from benchmarks.measure import Limits, count_work
from benchmarks.roofline import rollout_seconds
from benchmarks.synthetic import REAL
from trainer.commands import train

ROOT = Path(__file__).parents[1]
ABSENT = ("hydra", "omegaconf", "datasets", "wandb", "math_verify", "latex2sympy2_extended", "trl", "vllm")


def make(*arguments, **environment):
    command = ["make", "-s", "gpu-check", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def without(modules, folder):
    """The environment of an interpreter that lacks these."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({list(modules)}))\n")
    return {"PYTHONPATH": str(folder)}


def script(name, code, seconds=60, **options):
    return Part(name, ["-c", code], seconds, **options)


def statuses(report):
    rows = [line.split(" | ") for line in report.read_text().partition("\n## ")[0].splitlines() if line[:2] == "| "]
    return {row[0][2:]: row[1] for row in rows[1:]}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The check's own command line, with these parts in place of the real ones."""

    def run(*stages, options=()):
        monkeypatch.setattr(check, "plan", lambda *_: stages)
        monkeypatch.setattr(check, "GRACE", 0.1)
        monkeypatch.setattr("signal.signal", lambda *_: None)
        monkeypatch.setattr(sys, "argv", ["check", "--out", str(tmp_path / "report.md"), *options])
        return check.main(), tmp_path / "report.md"

    return run


def test_a_part_that_fails_or_hangs_costs_no_other(run):
    child = "import subprocess, sys; print(subprocess.Popen(['sleep', '600']).pid)"
    stubborn = f"import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); {child}; time.sleep(600)"
    status, report = run(
        [script("crashes", "print('so far'); 1 / 0"), script("hangs", stubborn, seconds=1.5)],
        [script("lacks", "", needs=["no_such_module"]), script("may", "", needs=["no_such_module"], optional=True)],
        [script("last", "print('the end')")],
    )
    failed = dict.fromkeys(("crashes", "hangs", "lacks"), "FAILED")
    assert status == 1 and statuses(report) == {**failed, "may": "skipped", "last": "passed"}
    text = report.read_text()
    assert all(said in text for said in ("so far", "ZeroDivisionError", "its limit", "no_such_module", "the end"))
    orphan = int(text.partition("## hangs\n\n````text\n")[2].split()[0])
    assert not psutil.pid_exists(orphan) or psutil.Process(orphan).status() == psutil.STATUS_ZOMBIE


def test_a_part_may_find_that_the_machine_lacks_what_it_checks(run):
    status, report = run([script("two", f"print('it needs two GPUs'); raise SystemExit({check.SKIPPED})")])
    assert status == 0 and "| two | skipped | 0 | it needs two GPUs |" in report.read_text()


@pytest.mark.parametrize(("installed", "unmet"), [("3.7.1", None), ("3.9.0", "triton==3.7.1")])
def test_triton_must_be_the_one_that_torch_pins(monkeypatch, installed, unmet):
    monkeypatch.setattr(backend.metadata, "requires", lambda _: ["sympy", 'triton==3.7.1; platform_system == "Linux"'])
    monkeypatch.setattr(backend.metadata, "version", lambda _: installed)
    assert backend.unmet_triton_pin() == unmet


@pytest.mark.slow
@pytest.mark.parametrize("part", ["quatro", "lag", "plain", "sft", "qlora", "paged_8bit", "ddp", "fsdp2"])
def test_each_recipe_passes_at_a_small_size(tmp_path, part):
    report = tmp_path / "report.md"
    arguments = f"ARGS=--tiny --minutes 60 --out {report} --only {part}"
    done = make(f"PYTHON={sys.executable}", arguments, **without(ABSENT, tmp_path))
    assert done.returncode == 0 and statuses(report) == {part: "passed"}, report.read_text()
    assert "| 3, resumed |" in report.read_text()
    assert ("Ratio rounding, pass" in report.read_text()) == (part in ("quatro", "plain", "qlora"))


def test_the_whole_has_a_limit_too(run):
    slow = script("slow", "import time; time.sleep(600)", seconds=6000)
    status, report = run([slow], [script("late", "")], options=["--minutes", "0.005"])
    assert status == 1 and "| late | FAILED | 0 | no time was left" in report.read_text()


def test_tests_that_all_skip_are_no_pass(run):
    status, report = run([Part("tests", ["-c", "print('3 skipped')", "pytest"], 60)])
    assert status == 1 and "no test ran" in report.read_text()


def test_the_report_holds_no_secret(run, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "key-of-wandb")
    told = f"key-of-wandb hf_{'x' * 34} https://me:hunter2@index.example/simple {Path.home()}/models"
    code = f"import os; print(os.environ.get('WANDB_API_KEY', 'unset'), os.environ['HF_HUB_OFFLINE'], {told!r})"
    status, report = run([script("chatty", code), script("may", "", needs=["no_such_module"], optional=True)])
    assert status == 0 and "unset 1 *** *** https://***@index.example/simple ~/models" in report.read_text()


def test_a_check_that_is_stopped_leaves_its_report_and_no_process(tmp_path):
    report, started = tmp_path / "report.md", tmp_path / "started"
    wait = f"import os, time; open({str(started)!r}, 'w').write(str(os.getpid())); time.sleep(600)"
    stages = f"[[c.Part('first', ['-c', ''], 60)], [c.Part('second', ['-c', {wait!r}], 600)]]"
    code = f"import sys, benchmarks.check as c; c.plan = lambda *_: {stages}; sys.exit(c.main())"
    process = subprocess.Popen([sys.executable, "-c", code, "--out", report], cwd=ROOT)
    while not (started.exists() and started.read_text()):
        assert process.poll() is None
        time.sleep(0.02)
    process.terminate()
    assert process.wait() == 130 and not psutil.pid_exists(int(started.read_text()))
    assert statuses(report) == {"first": "passed", "second": "FAILED"}


def test_without_a_gpu_it_fails_and_installs_nothing(tmp_path):
    report, venv = tmp_path / "report.md", tmp_path / "venv"
    done = make(f"PYTHON={sys.executable}", f"VENV={venv}", f"ARGS=--out {report}", CUDA_VISIBLE_DEVICES="")
    assert done.returncode and "sees no GPU" in done.stderr and not venv.exists()
    assert set(statuses(report).values()) == {"FAILED"} and f"torch {torch.__version__}" in report.read_text()


def test_an_interpreter_without_torch_leads_to_an_install(tmp_path):
    done = make("-n", f"PYTHON={sys.executable}", f"VENV={tmp_path}/venv", **without(["torch"], tmp_path))
    assert f"install && {{ {tmp_path}/venv/bin/python" in done.stdout and not (tmp_path / "venv").exists()


@pytest.mark.parametrize(
    "parts",
    ["training", pytest.param("backend parity families kernels training benchmark", marks=pytest.mark.slow)],
    ids=["short", "whole"],
)
def test_the_tiny_check_passes_with_what_a_bare_gpu_machine_has(tmp_path, parts):
    report = tmp_path / "report.md"
    arguments = f"ARGS=--tiny --kernels torch --minutes 60 --out {report} --only {parts} vllm trl"
    done = make(f"PYTHON={sys.executable}", arguments, **without(ABSENT, tmp_path))
    assert done.returncode == 0, report.read_text()
    assert statuses(report) == {**dict.fromkeys(parts.split(), "passed"), "vllm": "skipped", "trl": "skipped"}
    assert "| 3, resumed |" in report.read_text() and ("benchmark" in parts) == (
        "of its roofline" in report.read_text()
    )


@pytest.mark.slow
def test_the_report_replaces_no_other_file(tmp_path):
    notes = tmp_path / "notes.md"
    notes.write_text("# Mine")
    done = make(f"PYTHON={sys.executable}", f"ARGS=--tiny --out {notes}")
    assert done.returncode and "name another file" in done.stderr and notes.read_text() == "# Mine"


@pytest.mark.parametrize("fault", ["lost moments", "stale weights"])
def test_the_three_steps_catch_a_fault(monkeypatch, fault):
    monkeypatch.setattr(sys, "argv", ["resume", "--tiny", "--hardware=cpu", "--kernels=torch"])
    load_learner = train.load_learner

    def load_broken(*arguments):
        learner, sampler = load_learner(*arguments)
        if fault == "lost moments":
            monkeypatch.setattr("trainer.runs.checkpoint.load_optimizer_tensors", lambda *_: None)
        else:
            sampler.refresh()
            sampler.weights.embeddings = sampler.weights.embeddings.clone()
            sampler.refresh = sampler.release = lambda: None
        return learner, sampler

    monkeypatch.setattr(train, "load_learner", load_broken)
    with pytest.raises(SystemExit, match="other weights" if fault == "lost moments" else "sampler disagrees"):
        resume.main()


@pytest.mark.slow
@pytest.mark.skipif(not (find_spec("vllm") and find_spec("trl")), reason="needs vLLM and TRL")
def test_trl_with_vllm_does_the_same_work(tmp_path):
    report = tmp_path / "report.md"
    done = make(f"PYTHON={sys.executable}", f"ARGS=--tiny --minutes 60 --out {report} --only trl")
    assert done.returncode == 0 and "times as fast as TRL with vLLM" in report.read_text(), report.read_text()


def test_the_lengths_are_uneven_in_the_way_that_the_report_says():
    lengths = REAL.lengths(1280)
    assert statistics.median(lengths) == 500 and lengths.count(3000) == round(0.03 * 1280) and min(lengths) >= 1
    assert abs(statistics.correlation(lengths, range(1280))) < 0.1


def test_the_roofline_is_the_counted_work_where_one_limit_binds():
    prompts, lengths = [30, 7], [5, 40, 12, 1, 9, 9]
    work = count_work(REAL.config, prompts, lengths, 2)

    def least(rows, flops=float("inf"), bandwidth=float("inf")):
        return rollout_seconds(REAL.config, prompts, lengths, rows, 2, Limits(flops, bandwidth))

    assert least(6, bandwidth=1) == pytest.approx(work.decode_bytes, rel=1e-9)
    assert least(6, flops=1) == pytest.approx(work.sample_flops, rel=1e-9) == least(1, flops=1)
    alone = sum(
        count_work(REAL.config, [prompts[n // 3]], [length], 2).decode_bytes for n, length in enumerate(lengths)
    )
    assert least(1, bandwidth=1) == pytest.approx(alone, rel=1e-9)
    assert max(least(3, flops=2), least(3, bandwidth=1)) <= least(3, 2, 1) < least(3, flops=2) + least(3, bandwidth=1)
