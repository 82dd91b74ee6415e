"""Run a sweep's jobs, each in a process of its own, so that none inherits another's device state or wandb run."""

import contextlib
import ctypes
import json
import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from evaluation.files.runs import flatten
from rewards.errors import UserError
from trainer.cli.compose import Job, Plan
from trainer.cli.files import CONF
from trainer.keys import quoted

log = logging.getLogger(__name__)

IN_SWEEP = "TETHER_IN_SWEEP"  # set for a sweep's jobs, whose keys the sweep has warned of already


class Process(Protocol):
    def poll(self) -> int | None: ...

    def send_signal(self, number: int, /) -> None: ...


Start = Callable[..., Process]  # with the arguments of `start`


def run_sweep(plan: Plan, folder: Path) -> int:
    """A grid without Hydra, for callers of the released function. Returns 1 if any job failed, and else 0."""
    outcomes, _ = run_jobs(plan, folder)
    print_summary(plan, folder, outcomes)
    return exit_status(outcomes)


def exit_status(outcomes: dict[str, str]) -> int:
    return int(any(result.startswith("failed") for result in outcomes.values()))


def run_jobs(
    plan: Plan, folder: Path, begin: Start | None = None, shares: list[dict[str, str]] | None = None
) -> tuple[dict[str, str], bool]:
    """How each job ended, by name, and whether a signal or the deadline has ended the whole sweep.

    `begin` takes the place of `start`, and `shares` that of `slots`.
    """
    free, begin = list(shares or slots(plan.jobs)), begin or start
    side_by_side = len(free) > 1
    waiting = list(plan.jobs)
    running: dict[Process, tuple[Job, dict[str, str]]] = {}
    outcomes: dict[str, str] = {}
    stopping = out_of_time = False
    log.info("A sweep of %d jobs in %s", len(waiting), folder)

    with caught_signals() as signals:
        while running or (waiting and not stopping and not out_of_time):
            while signals:
                number, stopping = signals.pop(0), True
                for process in running:
                    process.send_signal(number)
            if waiting and free and not stopping and not out_of_time:
                job = waiting.pop(0)
                if time.time() < (job.config.train.deadline or float("inf")):
                    log.info("Job %d of %d: %s", len(plan.jobs) - len(waiting), len(plan.jobs), job.name)
                    slot = free.pop(0)
                    running[begin(job, plan, folder, slot, to_file=side_by_side)] = job, slot
                continue
            time.sleep(0.05)
            for process in [process for process in running if process.poll() is not None]:
                job, slot = running.pop(process)
                free.append(slot)
                result = outcome(process.poll() or 0, folder / job.name, job.config.command, stopping)
                outcomes[job.name] = result
                if side_by_side:
                    log.info("%s: %s; its output is in %s.log", job.name, result, folder / job.name)
                # A job that the deadline stopped has left too little time for another to load and evaluate.
                out_of_time |= result == "stopped" and only_deadline_stops(job)

    cut_short = stopping or out_of_time or len(outcomes) < len(plan.jobs)
    for job in plan.jobs:
        outcomes.setdefault(job.name, "finished" if read_results(folder / job.name).get("finished") else "not started")
    return {job.name: outcomes[job.name] for job in plan.jobs}, cut_short


def slots(jobs: list[Job]) -> list[dict[str, str]]:
    """For each job that may run at once, the environment that gives it its share of the machine."""
    count = min(jobs[0].config.sweep.parallel, len(jobs))
    if count == 1:
        return [{}]
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // count)))}
    gpus = visible_gpus() if any(job.config.hardware.device != "cpu" for job in jobs) else []
    if not gpus:
        return [threads] * count
    if count > len(gpus):
        raise UserError(f"sweep.parallel={count} needs a GPU for each job, but {len(gpus)} are visible; lower it")
    return [{**threads, "CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus[:count]]


def visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split() if gpu != "-1"]
    if not shutil.which("nvidia-smi"):
        return []
    query = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return query.stdout.split() if query.returncode == 0 else []


def job_command(job: Job, plan: Plan, folder: Path) -> list[str]:
    # -P keeps the working folder off the path, unless it is where this copy of Tether was found.
    command = [sys.executable, *([] if CONF.parent == Path.cwd() else ["-P"]), "-m", "trainer"]
    command += [f"--config-dir={path}" for path in plan.config_dirs]
    command += [f"--config-path={plan.files.path}", f"--config-name={plan.files.name}", *job.overrides]
    command += ["hydra.mode=RUN", *job.identity]
    command.append(quoted("output_dir", str(folder / job.name)))
    if job.config.wandb.group is None:
        # A default folder is named by the time of day alone, which comes round again.
        name = folder.name if plan.folder else f"{folder.parent.name}_{folder.name}"
        command.append(quoted("wandb.group", name))
    return command


def start(
    job: Job, plan: Plan, folder: Path, slot: dict[str, str], *, to_file: bool, ignore: signal.Signals | None = None
) -> subprocess.Popen[bytes]:
    """`ignore` is a signal that is meant for this process, and would kill the job's if it got there too."""
    follow_parent = stop_with_parent()

    def prepare() -> None:
        if ignore:
            signal.signal(ignore, signal.SIG_IGN)
        if follow_parent:
            follow_parent()

    with contextlib.ExitStack() as stack:
        (folder / job.name).parent.mkdir(parents=True, exist_ok=True)
        output = stack.enter_context(open(folder / f"{job.name}.log", "ab")) if to_file else None
        return subprocess.Popen(
            job_command(job, plan, folder),
            env={**os.environ, **slot, IN_SWEEP: "1"},
            stdout=output,
            stderr=output,
            # Outside the terminal's process group, a job hears Ctrl-C once, from us. Twice would mean "don't save".
            start_new_session=True,
            preexec_fn=prepare,
        )


def stop_with_parent() -> Callable[[], object] | None:
    """On Linux, have the kernel send the job SIGTERM if the sweep is killed outright."""
    if sys.platform != "linux":
        return None
    prctl, set_parent_death_signal = ctypes.CDLL(None).prctl, 1
    return lambda: prctl(set_parent_death_signal, signal.SIGTERM)


@contextlib.contextmanager
def caught_signals(*others: signal.Signals, tell: Callable[[list[int]], object] = len) -> Iterator[list[int]]:
    """A list that collects the signals to pass on. A closed terminal counts as SIGTERM, except under nohup.

    `tell` is called with the list each time that it grows.
    """
    caught: list[int] = []
    meanings = {number: number for number in (signal.SIGINT, signal.SIGTERM, *others)}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        meanings[signal.SIGHUP] = signal.SIGTERM

    def note(number: int, _: object) -> None:
        caught.append(meanings[signal.Signals(number)])
        tell(caught)

    before = {key: signal.signal(key, note) for key in meanings}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def outcome(status: int, run_folder: Path, command: str, stopping: bool) -> str:
    if stopping and status in (-signal.SIGINT, -signal.SIGTERM, 130, 143):  # it had not yet begun to train
        return "stopped"
    if status:
        return f"failed (exit {status})" if status > 0 else f"failed (signal {-status})"
    # A run that a signal stopped has no results, and a preflight never has any.
    return "finished" if command == "preflight" or read_results(run_folder).get("finished") else "stopped"


def only_deadline_stops(job: Job) -> bool:
    train = job.config.train
    return train.deadline is not None and not (
        train.max_seconds or train.stop_after or job.config.curriculum.stop_after
    )


def read_results(run_folder: Path) -> dict:
    file = run_folder / "results.json"
    return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}


def print_summary(plan: Plan, folder: Path, outcomes: dict[str, str]) -> None:
    width = max(len(name) for name in outcomes)
    print()
    for name, result in outcomes.items():
        results, score = flatten(read_results(folder / name)), ""
        for key, digits in (("Pass@1", 1), ("mean.Pass@1", 1), ("Reward", 4), ("NLL", 4)):
            if results.get(key) is not None:
                values = [results.get(f"baseline.{key}"), results[key]]
                score = f"{key} " + " → ".join(f"{value:.{digits}f}" for value in values if value is not None)
        start = "mean.best_start" if "mean.Pass@1" in results else "best_start"
        if score.startswith(("Pass", "mean")) and (raw := results.get(f"{start}.without_template")) is not None:
            score += f" ({raw:.1f} at the start without the chat template)"
        print(f"{name:<{width}}  {result:<18}  {score}".rstrip())
    if set(outcomes.values()) != {"finished"}:
        print(f"\nTo finish what is left, repeat the command with {shlex.quote(f'output_dir={folder}')}")
    if any({"Pass@1", "Reward", "NLL"} & read_results(folder / name).keys() for name in outcomes):
        compare = ["python", "-m", "evaluation", "compare", str(folder), "--out", str(folder / "report.html")]
        print(f"\nTo compare the runs:\n  {shlex.join(compare)}")
