"""Run a sweep's jobs, each in a process of its own, so that none inherits another's device state or wandb run."""

import contextlib
import ctypes
import importlib
import json
import logging
import multiprocessing
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path

from evaluation.files.keys import flatten
from rewards.errors import UserError
from trainer.cli import ROOT
from trainer.cli.compose import CHECKED, Job, Plan
from trainer.config import quoted
from trainer.system.process import tune_process

log = logging.getLogger(__name__)

STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
PR_SET_PDEATHSIG = 1  # The number is from Linux's prctl.h.

Slot = dict[str, str]  # A slot is the environment that gives a job its share of the machine.
Program = Callable[[list[str]], object]  # A program runs a job in the current process, given the job's arguments.


def new_python(arguments: list[str]) -> None:
    """Replace this process with a fresh interpreter that runs the job."""
    # -P keeps the working folder off the path, unless this copy of Tether was found there.
    flags = [] if Path.cwd() == ROOT else ["-P"]
    os.execv(sys.executable, [sys.executable, *flags, "-m", "trainer", *arguments])


def preloaded(main: Program) -> Program:
    """Import torch and transformers once, so that jobs can run `main` in a fork. Call it before user code loads.

    On a CPU those imports take ten seconds, which is longer than many of a contest's trials. A fork cannot use a GPU
    that its parent has looked for, and it lacks its parent's threads, so in those cases each job starts afresh.
    """
    if sys.platform != "linux" or "torch" in sys.modules:
        return new_python
    tune_process()
    import torch

    if torch.cuda.is_available():
        return new_python
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP then starts no threads in this process.
    for command in ("train", "evaluate"):
        importlib.import_module(f"trainer.commands.{command}")

    def run_in_fork(arguments: list[str]) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        share = os.environ.get("OMP_NUM_THREADS", "")
        torch.set_num_threads(int(share) if share.isdecimal() else threads)
        main(arguments)

    return run_in_fork


def run_jobs(plan: Plan, folder: Path, slots: list[Slot], program: Program = new_python) -> tuple[dict[str, str], bool]:
    """Return how each job ended, by name, and whether a signal or the deadline has ended the whole sweep."""
    free, waiting, side_by_side = list(slots), list(plan.jobs), len(slots) > 1
    running: dict[BaseProcess, tuple[Job, Slot]] = {}
    outcomes: dict[str, str] = {}
    stopping = out_of_time = False
    log.info("A sweep of %d jobs in %s", len(waiting), folder)

    with caught_signals() as signals:
        while running or (waiting and not stopping and not out_of_time):
            while signals:
                number, stopping = signals.pop(0), True
                for process in running:
                    send_signal(process, number)
            if waiting and free and not stopping and not out_of_time:
                job = waiting.pop(0)
                if time.time() < (job.config.train.deadline or float("inf")):
                    log.info("Job %d of %d: %s", len(plan.jobs) - len(waiting), len(plan.jobs), job.name)
                    slot = free.pop(0)
                    running[start(job, plan, folder, slot, program, to_file=side_by_side)] = job, slot
                continue
            time.sleep(0.05)
            for process in [process for process in running if not process.is_alive()]:
                job, slot = running.pop(process)
                free.append(slot)
                outcomes[job.name] = ending = outcome(process, job, folder, stopping)
                if side_by_side:
                    log.info("%s: %s; its output is in %s.log", job.name, ending, folder / job.name)
                # A job that the deadline stopped has left too little time for another to load and evaluate.
                train, curriculum = job.config.train, job.config.curriculum
                has_own_limit = train.max_seconds or train.stop_after or curriculum.stop_after
                out_of_time |= ending == "stopped" and train.deadline is not None and not has_own_limit

    cut_short = stopping or out_of_time or len(outcomes) < len(plan.jobs)
    for job in plan.jobs:
        outcomes.setdefault(job.name, "finished" if read_results(folder / job.name).get("finished") else "not started")
    return {job.name: outcomes[job.name] for job in plan.jobs}, cut_short


def share_machine(jobs: list[Job]) -> list[Slot]:
    """Make a slot for each job that may run at once. A slot has one GPU, and an equal share of the cores."""
    count = min(jobs[0].config.sweep.parallel, len(jobs))
    if count == 1:
        return [{}]
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // count)))}
    gpus = _visible_gpus() if any(job.config.hardware.device != "cpu" for job in jobs) else []
    if 0 < len(gpus) < count:
        raise UserError(f"sweep.parallel={count} needs a GPU for each job, but {len(gpus)} are visible; lower it")
    return [{**threads, "CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus[:count]] or [threads] * count


def _visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split() if gpu != "-1"]
    if not shutil.which("nvidia-smi"):
        return []
    query = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return query.stdout.split() if query.returncode == 0 else []


def start(
    job: Job, plan: Plan, folder: Path, slot: Slot, program: Program, *, to_file: bool = False, ignore: int = 0
) -> BaseProcess:
    """Start a job's process. `ignore` is a signal that is meant for this process, and would kill the job's too."""
    arguments = [*(f"--config-dir={path}" for path in plan.files.dirs), f"--config-path={plan.files.path}"]
    arguments += [f"--config-name={plan.files.name}", *job.overrides, "hydra.mode=RUN", *job.identity]
    arguments.append(quoted("output_dir", str(folder / job.name)))
    if job.config.wandb.group is None:  # A fresh folder's name is only the time of day, so the group gets its date too.
        arguments.append(quoted("wandb.group", folder.name if plan.folder else f"{folder.parent.name}_{folder.name}"))
    (folder / job.name).parent.mkdir(parents=True, exist_ok=True)

    def become_job() -> None:
        os.setsid()  # The job then hears Ctrl-C only once, from the sweep. Twice would mean "do not save".
        if sys.platform == "linux":  # The kernel tells the job to save and stop if the sweep is killed outright.
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
        if to_file:
            with open(folder / f"{job.name}.log", "ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
        os.environ.update(slot | {CHECKED: "1"})
        for number in (*STOPS, *filter(None, [ignore])):
            signal.signal(number, signal.SIG_IGN if number == ignore else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
        program(arguments)

    # A daemon is told to stop if the sweep fails. A job that stays a fork cannot be one, since it needs children.
    process = multiprocessing.get_context("fork").Process(target=become_job, daemon=program is new_python)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)  # Signals wait until the job has dropped our handlers.
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return process


def send_signal(process: BaseProcess, number: int) -> None:
    if process.is_alive() and process.pid:
        os.kill(process.pid, number)


@contextlib.contextmanager
def caught_signals(*others: int, tell: Callable[[list[int]], object] = len) -> Iterator[list[int]]:
    """Collect the signals to pass on to jobs in a list, and call `tell` with that list each time that it grows.

    A closed terminal counts as SIGTERM, except under nohup.
    """
    caught: list[int] = []

    def note(number: int, _: object) -> None:
        caught.append(signal.SIGTERM if number == signal.SIGHUP else number)
        tell(caught)

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    with contextlib.ExitStack() as stack:
        for number in {*STOPS, *others} - ({signal.SIGHUP} if under_nohup else set()):
            stack.callback(signal.signal, number, signal.signal(number, note))
        yield caught


def outcome(process: BaseProcess, job: Job, folder: Path, stopping: bool) -> str:
    status = process.exitcode
    if stopping and status in (-signal.SIGINT, -signal.SIGTERM, 130, 143):  # The job had not yet begun to train.
        return "stopped"
    if status:
        return f"failed (exit {status})" if status > 0 else f"failed (signal {-status})"
    # A run that a signal stopped may have no results, and a preflight never has any.
    finished = job.config.command == "preflight" or read_results(folder / job.name).get("finished")
    return "finished" if finished else "stopped"


def exit_status(outcomes: dict[str, str]) -> int:
    return int(any(ending.startswith("failed") for ending in outcomes.values()))


def read_results(run_folder: Path) -> dict:
    file = run_folder / "results.json"
    return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}


def print_summary(folder: Path, outcomes: dict[str, str]) -> None:
    """Print each job's outcome and score, and the commands that finish the sweep and compare its runs."""
    width, can_compare = max(map(len, outcomes)), False
    print()
    for name, ending in outcomes.items():
        results, score = flatten(read_results(folder / name)), ""
        can_compare |= bool({"Pass@1", "Reward", "NLL"} & results.keys())
        for key, digits in (("Pass@1", 1), ("mean.Pass@1", 1), ("Reward", 4), ("NLL", 4)):
            if results.get(key) is not None:
                values = [results.get(f"baseline.{key}"), results[key]]
                score = f"{key} " + " → ".join(f"{value:.{digits}f}" for value in values if value is not None)
        best_start = "mean.best_start" if "mean.Pass@1" in results else "best_start"
        if score.startswith(("Pass", "mean")) and (raw := results.get(f"{best_start}.without_template")) is not None:
            score += f" ({raw:.1f} at the start without the chat template)"
        print(f"{name:<{width}}  {ending:<18}  {score}".rstrip())
    if set(outcomes.values()) != {"finished"}:
        print(f"\nTo finish what is left, repeat the command with {shlex.quote(f'output_dir={folder}')}")
    if can_compare:
        command = ["tether", "compare", str(folder), "--out", str(folder / "report.html")]
        print(f"\nTo compare the runs:\n  {shlex.join(command)}")
