import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time

import pytest
import torch
from filelock import FileLock
from safetensors import SafetensorError

from rewards.errors import UserError
from tests.parts import SMALL_EVAL, assert_same_run, letters, metrics, results, run, weights
from trainer.collect.groups import GroupSampler
from trainer.learn.update import Learner
from trainer.model import export
from trainer.runs import checkpoint
from trainer.runs.folder import RunFolder
from trainer.system.disk import numbered

# Ten problems, four a step: an epoch ends in the middle of step 3 and at the end of step 5.
LONG = ["train.steps=6", "checkpoint.every=2", "optim.schedule=cosine", "optim.warmup=1"]
ADAPTIVE = ["kl.beta=0.05", "kl.target=0.001"]


def on_call(monkeypatch, owner, name, number, action):
    """Do `action` just before the `number`th call."""
    original, calls = getattr(owner, name), []

    def wrapper(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def checkpoints(folder):
    return list(numbered(folder / "checkpoints"))


def noisy(completions, **_):
    return [score + random.random() + torch.rand(1).item() for score in letters(completions)]


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    return run(tiny(), tmp_path_factory.mktemp("whole"), *LONG)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "overrides",
    [
        [*ADAPTIVE, f"reward.functions=[{__name__}.noisy]"],
        ["method=dapo", "reward.functions=[tests.parts.odd_golds_only]", "adapter=lora", "optim=dimuon", *ADAPTIVE],
        ["hardware.precision=fp16", "hardware.optimizer=paged_8bit"],
        ["command=sft", "sft.batch_size=4", "adapter=lora", "adapter.dropout=0.3", "sft.holdout=2"],
    ],
)
def test_a_signal_saves_and_the_run_goes_on_exactly(tiny, tmp_path, monkeypatch, overrides):
    model, overrides = tiny(intermediate_size=128), [*overrides, *LONG, "train.steps=4"]
    expected = run(model, tmp_path / "whole", *overrides)
    number = signal.SIGINT if "command=sft" in overrides else signal.SIGTERM
    on_call(monkeypatch, Learner, "update", 3 if "command=sft" in overrides else 5, lambda: signal.raise_signal(number))
    folder = run(model, tmp_path / "stopped", *overrides)
    assert len(metrics(folder)) == 3 and checkpoints(folder) == [2, 3] and not (folder / "results.json").exists()
    assert_same_run(run(model, folder, *overrides), expected)
    if "kl.beta=0.05" in overrides:
        assert len({row["kl_beta"] for row in metrics(folder)}) > 2


@pytest.mark.slow
def test_a_run_stops_after_a_stage_and_goes_on_later(tiny, tmp_path):
    staged = [*LONG, "curriculum.stages=[{steps:3},{steps:3,group_size:2}]"]
    folder = run(tiny(), tmp_path / "a", *staged, "curriculum.stop_after=1")
    assert (results(folder)["step"], results(folder)["finished"]) == (3, False)
    assert_same_run(run(tiny(), folder, *staged), run(tiny(), tmp_path / "b", *staged))


@pytest.mark.slow
def test_only_the_last_stage_may_grow(tiny, tmp_path):
    run(tiny(), tmp_path, "train.steps=null", "curriculum.stages=[{steps:1},{steps:1}]")
    with pytest.raises(UserError, match=r"curriculum.stages.0.steps \(1, now 2\)"):
        run(tiny(), tmp_path, "train.steps=null", "curriculum.stages=[{steps:2},{steps:1}]")
    rows = metrics(run(tiny(), tmp_path, "train.steps=null", "curriculum.stages=[{steps:1},{steps:2}]"))
    assert [row["stage"] for row in rows] == [1, 2, 2]


def test_max_seconds_saves_exports_and_can_go_on(tiny, tmp_path, monkeypatch, whole):
    clock = time.monotonic
    on_call(monkeypatch, Learner, "update", 5, lambda: monkeypatch.setattr(time, "monotonic", lambda: clock() + 1e4))
    folder = run(tiny(), tmp_path, *LONG, "train.max_seconds=5000")
    assert (results(folder)["step"], results(folder)["finished"], checkpoints(folder)) == (3, False, [2, 3])
    assert weights(folder).keys() == weights(whole).keys()
    assert_same_run(run(tiny(), folder, *LONG), whole)


def test_the_deadline_leaves_time_for_the_last_evaluation(tiny, tmp_path, monkeypatch):
    spent, real, sample = [0.0], (time.time, time.monotonic), GroupSampler.sample

    def slow(self, *args, **named):  # a step takes 1,000 s and an evaluation 3,000 s
        spent[0] += 3000 if "eval" in args else 1000
        return sample(self, *args, **named)

    monkeypatch.setattr(GroupSampler, "sample", slow)
    monkeypatch.setattr(time, "time", lambda: real[0]() + spent[0])
    monkeypatch.setattr(time, "monotonic", lambda: real[1]() + spent[0])
    deadline = time.time() + 10_500
    scores = results(run(tiny(), tmp_path, *LONG, *SMALL_EVAL, f"train.deadline={deadline}"))
    assert (scores["step"], scores["finished"]) == (2, False) and "Pass@1" in scores and time.time() < deadline


def test_an_interrupted_evaluation_keeps_its_finished_problems(tiny, tmp_path, monkeypatch):
    overrides = [*SMALL_EVAL, "hardware.sample_rows=4", "checkpoint.final=false"]
    expected = run(tiny(), tmp_path / "whole", *overrides)
    asked, sample = [], GroupSampler.sample

    def watched(self, tasks, *args, **named):
        asked.append(len(tasks))
        for count, item in enumerate(sample(self, tasks, *args, **named), start=1):
            yield item
            if len(asked) == 4 and count == 1:  # the baseline, two steps, then the last evaluation
                signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(GroupSampler, "sample", watched)
    folder = run(tiny(), tmp_path / "stopped", *overrides)
    part = folder / "eval" / "step-2" / "part-0.jsonl"
    done = len(part.read_text().splitlines())
    part.write_text(part.read_text() + '{"number": 4, "sam')
    run(tiny(), folder, *overrides)
    assert 0 < done < 5 and asked == [5, 4, 4, 5, 5 - done]
    assert results(folder) == results(expected)
    assert (folder / "eval/step-2/samples.jsonl").read_text() == (expected / "eval/step-2/samples.jsonl").read_text()


@pytest.fixture
def copied(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


@pytest.fixture
def unfinished(copied):
    (copied / "results.json").unlink()
    shutil.rmtree(copied / "model")
    return copied


def test_a_finished_run_is_left_as_it_is(tiny, copied):
    before = snapshot(copied)
    assert snapshot(run(tiny(), copied, *LONG, "train.micro_batch_tokens=7")) == before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optim.lr=0.5", "seed=3"], r"seed \(0, now 3\).*optim.lr \(0.001, now 0.5\)"),
        (["method=gspo"], "method._target_"),
        (["train.steps=5"], "train.steps.*only grow"),
        (["hardware.optimizer=paged_8bit"], "hardware.optimizer"),
        (["command=evaluate", *SMALL_EVAL], "command"),
    ],
)
def test_another_config_is_refused_by_its_keys(tiny, copied, overrides, message):
    before = snapshot(copied)
    with pytest.raises(UserError, match=message):
        run(tiny(), copied, *LONG, *overrides)
    assert snapshot(copied) == before


def test_data_may_move_but_not_change(tiny, tmp_path):
    for name, gold in (("a", 1), ("moved", 1), ("changed", 2)):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"problem": "What?", "answer": gold}))
    folder = run(tiny(), tmp_path / "run", f"data.path={tmp_path}/a.jsonl", "train.steps=1")
    assert len(metrics(run(tiny(), folder, f"data.path={tmp_path}/moved.jsonl"))) == 2
    with pytest.raises(UserError, match="content of data"):
        run(tiny(), folder, f"data.path={tmp_path}/changed.jsonl")


@pytest.mark.slow
def test_a_longer_run_stretches_the_schedule_and_says_so(tiny, copied, whole, caplog):
    rows = metrics(run(tiny(), copied, *LONG, "train.steps=12", "train.micro_batch_tokens=50"))
    assert rows[:6] == metrics(whole) and [row["step"] for row in rows] == list(range(1, 13))
    assert rows[6]["lr"] > rows[5]["lr"] and "stretches" in caplog.text and checkpoints(copied) == [10, 12]


def test_a_folder_in_use_or_with_other_files_is_refused(tiny, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="another process"):
        run(tiny(), tmp_path)
    (tmp_path / "model").mkdir()
    with pytest.raises(UserError, match="holds model but no Tether run"):
        run(tiny(), tmp_path)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("weights.safetensors", lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]),
        ("optimizer.safetensors", lambda data: data[:100]),
        ("state.json", lambda data: data.replace(b'"position": 24', b'"position": 25')),
        ("state.json", lambda data: b""),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(tiny, unfinished, whole, caplog, name, harm):
    path = unfinished / "checkpoints" / "step-6" / name
    path.write_bytes(harm(path.read_bytes()))
    assert_same_run(run(tiny(), unfinished, *LONG), whole)
    assert "step-6 is damaged" in caplog.text


def test_a_run_never_starts_again_unasked_over_damaged_or_newer_checkpoints(tiny, unfinished):
    for path in unfinished.glob("checkpoints/*/weights.safetensors"):
        path.unlink()
    with pytest.raises(UserError, match="every checkpoint"):
        run(tiny(), unfinished, *LONG)
    (unfinished / "checkpoints/step-6/state.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="format version 2"):
        run(tiny(), unfinished, *LONG)


def test_a_full_disk_keeps_the_earlier_checkpoint(tiny, tmp_path, monkeypatch, whole):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    on_call(monkeypatch, checkpoint, "save_file", 4, full)
    with pytest.raises(UserError, match="No space left.*intact"):
        run(tiny(), tmp_path, *LONG, "checkpoint.keep=1")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-2"]
    assert_same_run(run(tiny(), tmp_path, *LONG), whole)


def test_non_finite_updates_stop_the_run_with_its_checkpoint_intact(tiny, tmp_path, monkeypatch, whole):
    loss = Learner._loss
    with monkeypatch.context() as patch:
        on_call(patch, Learner, "update", 5, lambda: patch.setattr(Learner, "_loss", lambda *a: loss(*a) * torch.nan))
        with pytest.raises(UserError, match="in a row"):
            run(tiny(), tmp_path, *LONG)
    assert [(row["nonfinite"], row["loss"] is None) for row in metrics(tmp_path)] == [(0, False), (0, False), (2, True)]
    assert_same_run(run(tiny(), tmp_path, *LONG), whole)


def flaky(completions, trainer_state, **_):
    if trainer_state.global_step == 3 and "JUDGE_IS_DOWN" in os.environ:
        raise TimeoutError("no answer")
    return letters(completions)


def test_a_failing_reward_function_loses_no_step(tiny, tmp_path, monkeypatch, whole):
    overrides = [*LONG, f"reward.functions=[{__name__}.flaky]"]
    with monkeypatch.context() as patch, pytest.raises(UserError, match="flaky failed on .*TimeoutError"):
        patch.setenv("JUDGE_IS_DOWN", "1")
        run(tiny(), tmp_path, *overrides)
    assert checkpoints(tmp_path) == [2, 3]
    torch.testing.assert_close(weights(run(tiny(), tmp_path, *overrides)), weights(whole), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("owner", "name", "error", "message"),
    [
        (export, "save_full", SafetensorError("No space left"), "cannot write .*model.*No space left"),
        (torch.optim.AdamW, "step", torch.OutOfMemoryError(), "out of memory.*adapter=lora"),
        (RunFolder, "claim", PermissionError(errno.EACCES, "Permission denied"), "Permission denied"),
    ],
)
def test_a_fault_of_the_machine_is_one_line(tiny, tmp_path, monkeypatch, owner, name, error, message):
    def fail():
        raise error

    on_call(monkeypatch, owner, name, 1, fail)
    with pytest.raises(UserError, match=message):
        run(tiny(), tmp_path)


def test_a_finished_run_gets_the_report_that_a_kill_denied_it(tiny, copied):
    (copied / "report.html").unlink()
    assert (run(tiny(), copied, *LONG) / "report.html").exists()


def test_other_weights_under_the_same_name_are_refused(tiny, tmp_path, whole):
    model = shutil.copytree(tiny(), tmp_path / "model")
    run(model, tmp_path / "run", "command=evaluate", *SMALL_EVAL)
    shutil.copy(whole / "model/model.safetensors", model)
    with pytest.raises(UserError, match="weights of model.name"):
        run(model, tmp_path / "run", "command=evaluate", *SMALL_EVAL)


def test_after_a_slow_last_save_the_time_left_goes_to_the_evaluation(tiny, tmp_path, monkeypatch):
    spent, real = [0.0], (time.time, time.monotonic)
    monkeypatch.setattr(time, "time", lambda: real[0]() + spent[0])
    monkeypatch.setattr(time, "monotonic", lambda: real[1]() + spent[0])
    on_call(monkeypatch, checkpoint, "save_file", 1, lambda: spent.__setitem__(0, 1000.0))
    assert "Pass@1" in results(run(tiny(), tmp_path, *SMALL_EVAL, f"train.deadline={time.time() + 1500}"))


KILLED = [*LONG, *SMALL_EVAL, *ADAPTIVE, "eval.every=3", "checkpoint.every=1", "checkpoint.keep=1"]
# (file, function, which line run inside it): the middle of a save, of pruning, and the end of an epoch.
WATCHED = ("/run.py", "/folder.py", "/saving.py", "/checkpoint.py", "/train.py", "/export.py")
AIMED = [("checkpoint.py", "write_checkpoint", line) for line in (12, 50, 150)] + [("run.py", "log", 22)]


def run_until(model, folder, moment):
    """Run, and die by SIGKILL at the given line. With no moment, write down how many lines a whole run has."""
    file, function, target = moment or ("", None, -1)
    count = 0

    def on_line(frame, event, _):
        nonlocal count
        count += event == "line"
        if count == target:
            os.kill(os.getpid(), signal.SIGKILL)
        return on_line

    def on_function(frame, *_):
        code = frame.f_code
        watched = (file,) if file else WATCHED
        ours = f"{os.sep}trainer{os.sep}" in code.co_filename and code.co_filename.endswith(watched)
        return on_line if ours and function in (None, code.co_name) and not code.co_name.startswith("<") else None

    torch.set_num_threads(1)
    sys.settrace(on_function)
    run(model, folder, *KILLED)
    sys.settrace(None)
    (folder / "lines").write_text(str(count))


@pytest.mark.parametrize(("aimed", "seeded"), [(AIMED[1:2], 1), pytest.param(AIMED, 20, marks=pytest.mark.slow)])
def test_killed_at_any_moment_a_run_ends_as_one_never_stopped(tiny, tmp_path, aimed, seeded):
    context = multiprocessing.get_context("forkserver")  # so that torch is imported once
    context.set_forkserver_preload(["trainer.commands.train", "tests.parts", "peft", "matplotlib.figure"])

    def attempt(folder, moment=None):
        process = context.Process(target=run_until, args=(tiny(), folder, moment))
        process.start()
        process.join(300)
        return process.exitcode

    expected = tmp_path / "whole"
    assert attempt(expected) == 0
    lines = random.Random(0).sample(range(1, int((expected / "lines").read_text())), seeded)
    for index, moment in enumerate([*aimed, *(("", None, line) for line in lines)]):
        folder = tmp_path / str(index)
        assert attempt(folder, moment) == -signal.SIGKILL, moment
        assert attempt(folder) == 0, moment
        assert_same_run(folder, expected)
        assert results(folder) == results(expected) and (folder / "report.html").exists()
