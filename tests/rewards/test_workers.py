import multiprocessing
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import rewards
from rewards import Grader, Verdict, is_correct
from rewards.errors import UserError

HANG = r"\boxed{9^{9^{9^9}}}"
ROOT = str(Path(rewards.__file__).parent.parent)


def workers(grader):
    return sorted(worker.pid for worker in grader._pool._workers)


def test_a_hang_costs_one_time_out_and_the_rest_are_graded():
    with Grader(workers=1, timeout=1) as grader:
        hang, after = grader.submit(HANG, "5"), grader.submit(r"\boxed{\sqrt{25}}", "5")
        assert grader.submit(r"\boxed{5}", "5").done() and not hang.done()
        assert hang.result() == Verdict("9^{9^{9^9}}", False, True)
        assert after.result() == Verdict(r"\sqrt{25}", True, False)
        again = grader.submit("Once more: " + HANG, "5")
        assert again.done() and again.result().timed_out


def test_workers_start_late_outlive_ctrl_c_are_replaced_and_end_on_close():
    with Grader() as grader:
        assert [v.correct for v in grader.grade([r"\boxed{0.5}", "#### 3", "5"], ["1/2", "4", "5"])] == [
            True,
            False,
            False,
        ]
        assert workers(grader) == []
        assert grader.submit(r"\boxed{\sqrt{4}}", "2").result().correct
        [first] = workers(grader)
        assert not any("torch" in part.path for part in psutil.Process(first).memory_maps())
        psutil.Process(first).send_signal(signal.SIGINT)
        assert grader.submit(r"\boxed{\sqrt{9}}", "3").result().correct
        assert workers(grader) == [first]
        psutil.Process(first).kill()
        assert grader.submit(r"\boxed{\sqrt{16}}", "4").result() == Verdict(r"\sqrt{16}", True, False)
        [second] = workers(grader)
        pending = grader.submit(HANG, "5")
    assert second != first and not psutil.pid_exists(second)
    assert "closed" in str(pending.exception())


def test_is_correct_works_in_threads():
    with ThreadPoolExecutor(4) as threads:
        verdicts = threads.map(lambda n: is_correct(rf"\boxed{{\sqrt{{{n * n}}}}}", str(n + n % 2)), range(12))
    assert list(verdicts) == [True, False] * 6


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_is_correct_works_after_a_fork():
    assert is_correct(r"\boxed{\sqrt{36}}", "6")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(is_correct, (r"\boxed{\sqrt{169}+1}", "14")).get(120)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a busy orphan ends at its time-out")
def test_a_busy_worker_dies_with_its_killed_parent(tmp_path):
    script = tmp_path / "unguarded.py"  # a worker that imported it would start workers without end
    script.write_text(
        f"import sys; sys.path.insert(0, {ROOT!r})\n"
        "from rewards import Grader\n"
        "grader = Grader(workers=1, timeout=600)\n"
        "grader.submit('#### 2^2', '4').result()\n"
        f"stuck = grader.submit({HANG!r}, '5')\n"
        "print(sorted({'torch', 'sympy'} & set(sys.modules)), flush=True)\n"
        "stuck.result()\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert parent.stdout.readline() == "[]\n"
            [worker] = psutil.Process(parent.pid).children()
            while worker.status() != psutil.STATUS_RUNNING:
                time.sleep(0.01)
        finally:
            parent.kill()
    for _ in range(600):
        try:
            if worker.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    worker.kill()
    pytest.fail("the worker outlived its parent")


def test_answers_are_never_run_as_python(tmp_path):
    target = tmp_path / "written"
    code = f"open({str(target)!r}, 'w')"
    for form in ["@", r"\text{@}", r"\operatorname{@}(1)", r"x_{@}", r"\variable{@}", "1 + @"]:
        assert not is_correct(r"\boxed{" + form.replace("@", code) + "}", "x+1")
    assert not target.exists()
    assert not is_correct("The answer is len('ab')", "2")


@pytest.mark.parametrize("settings", [{"workers": 0}, {"timeout": 0}, {"timeout": float("nan")}, {"answer": "box"}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(UserError):
        Grader(**settings)
