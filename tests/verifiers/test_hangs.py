"""A verifier that hangs: the run still stops when it is told to, and time-outs are shown."""

import os
import signal
import time

import pytest

import trainer
from tests.parts import configure, metrics
from trainer.system import stopping


def hangs_after(file):
    def verifier(completion):
        if os.path.exists(file):
            with open(file, "a") as notes:
                notes.write("hung")
            time.sleep(600)
        return True

    return verifier


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("how", ["SIGTERM", "deadline"])
def test_a_stop_is_obeyed_with_a_checkpoint(tiny, tmp_path, monkeypatch, how):
    config = configure(tiny(), tmp_path / "run", "reward.timeout=3000", "checkpoint.every=0", "train.steps=5")
    config.train.deadline = time.time() + 3600
    fuse, interrupted, passed_on = tmp_path / "fuse", stopping.Stopper.interrupted, []

    def once_hung(stopper):
        if fuse.exists() and fuse.read_text():
            if how == "deadline":
                stopper.config.deadline = time.time()
            else:
                signal.raise_signal(signal.SIGTERM)
        return interrupted(stopper)

    monkeypatch.setattr(stopping.Stopper, "interrupted", once_hung)
    former = signal.signal(signal.SIGTERM, lambda *_: passed_on.append(True))
    try:
        result = trainer.train(config, verifier=hangs_after(str(fuse)), on_step=lambda _: fuse.touch())
    finally:
        signal.signal(signal.SIGTERM, former)
    assert not result.results and (result.folder / "checkpoints/step-1").is_dir()
    assert bool(passed_on) == (how == "SIGTERM")


def test_time_outs_appear_in_the_console_and_the_report(tiny, tmp_path, caplog):
    small = ["rollout.prompts=1", "rollout.group_size=2", "train.minibatches=1", "train.steps=1"]
    caplog.set_level("INFO")
    config = configure(tiny(), tmp_path, *small, "reward.timeout=0.1")
    folder = trainer.train(config, verifier=lambda completion: bool(completion and time.sleep(600))).folder
    assert metrics(folder)[0]["grader_timeouts"] == 2
    assert "grader_timeouts 2" in caplog.text and "2 verdicts took longer than reward.timeout" in caplog.text
    assert "2 verdicts in training took longer" in (folder / "report.html").read_text()
