"""A sweep as Hydra's launchers see it. Under any of them, each job gets a process of its own."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from rewards.errors import UserError
from trainer.cli.compose import Job, Plan, compose_trial
from trainer.cli.objective import read_objective
from trainer.cli.sweep import caught_signals, new_python, outcome, read_results, send_signal, share_machine, start


def check_launcher(plan: Plan) -> None:
    """Refuse a launcher or a sweeper that would fail later, or that would be ignored."""
    typed = {item.key_or_group: item.input_line for item in plan.overrides}
    if not (plan.is_sweep or plan.is_contest):
        for group in ("hydra/launcher", "hydra/sweeper"):
            if group in typed and "hydra.mode" not in typed:  # A job meant for a cluster must not train right here.
                raise UserError(f"{typed[group]} takes effect only in a sweep; add -m")
        return
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        what = "command=contest" if plan.is_contest else "-m"
        raise UserError(f"{what} cannot run under torchrun or accelerate; use sweep.parallel, or launch each job")
    if plan.launcher == "tether":
        share_machine(plan.jobs)
    elif plan.jobs[0].config.sweep.parallel > 1:
        raise UserError(f"sweep.parallel is for Tether's own launcher; hydra/launcher={plan.launcher} has its own keys")
    if plan.launcher == "submitit_slurm" and not shutil.which("srun"):
        raise UserError("hydra/launcher=submitit_slurm finds no Slurm here; run it on the cluster's login node")
    if plan.hydra["sweeper"].get("storage") and (version("optuna")[0], version("sqlalchemy")[0]) == ("2", "2"):
        raise UserError("hydra.sweeper.storage: Optuna 2 cannot use SQLAlchemy 2; pip install 'sqlalchemy<2' alembic")
    for key in ("nodes", "tasks_per_node"):
        if plan.hydra["launcher"].get(key, 1) != 1:
            raise UserError(f"hydra.launcher.{key} must be 1: a sweep's job is one process, on one GPU at most")


@dataclass
class Sweep:
    """Hydra's task function. Another launcher pickles it, and calls it once for each job, maybe on another machine."""

    plan: Plan
    folder: Path
    by_number: bool = False  # In a contest the plan's jobs are final, and Hydra sweeps over their numbers.
    ended: dict[str, str] = field(default_factory=dict)  # Only Tether's own launcher learns these outcomes.
    relay: Path | None = None  # Under joblib, this file has a byte for each signal that the sweep has received.

    def __call__(self, _: DictConfig) -> float | None:
        settings = HydraConfig.get()
        job = self.job(settings.job, settings.overrides)
        job.identity += [f"~hydra.callbacks.{name}" for name in settings.callbacks]  # The launcher has called them.
        # A search may draw the same values twice. The second job then waits, and finds the run finished.
        with FileLock(self.folder / job.name / ".trial.lock") if self.plan.searches else contextlib.nullcontext():
            return self.result(job, self._run(job))

    def job(self, hydra_job: Any, overrides: Any) -> Job:
        """The job that Hydra describes in `hydra.job` and `hydra.overrides`."""
        if self.by_number:
            return self.plan.jobs[int(hydra_job.num)]
        lines: Any = OmegaConf.to_container(overrides.task)
        return compose_trial(self.plan, lines, hydra_job.num, hydra_job.id)

    def result(self, job: Job, ending: str) -> float | None:
        """The number that a job returns to the sweeper."""
        if ending.startswith("failed"):
            raise UserError(f"job {job.name} {ending}")
        objective = job.config.sweep.objective
        return read_objective(objective, self.folder / job.name) if objective else None

    def outcomes(self) -> dict[str, str]:
        """Say how each job ended. Under another launcher, only the jobs' folders can tell."""
        names = [] if self.plan.searches else [job.name for job in self.plan.jobs]
        if self.plan.launcher == "tether":
            return dict.fromkeys(names, "not started") | self.ended if self.ended else {}
        names = names or sorted(file.parent.name for file in self.folder.glob("*/results.json"))
        runs = {name: self.folder / name for name in names if (self.folder / name).exists()}
        done = [run for run in runs.values() if read_results(run).get("finished") or (run / "preflight.json").exists()]
        return {name: "finished" if run in done else "not finished" for name, run in runs.items()}

    def _run(self, job: Job) -> str:
        """Run a job, and pass signals on to it so that it saves.

        Submitit ignores SIGTERM, so the job starts again after it. On a signal of its own, submitit requeues the job.
        """
        requeue = _requeue_signal()
        while not self._relayed():
            with caught_signals(*filter(None, [requeue])) as heard:
                process, passed_on = start(job, self.plan, self.folder, {}, new_python, ignore=requeue), 0
                while process.is_alive():
                    for number in [*heard, *self._relayed()][passed_on:]:
                        send_signal(process, signal.SIGTERM if number == requeue else number)
                        passed_on += 1
                    time.sleep(0.05)
            ending = outcome(process, job, self.folder, bool(heard))
            if self._relayed():
                break
            if heard and (not requeue or signal.SIGINT in heard):
                raise KeyboardInterrupt
            if not heard or ending == "finished":
                return ending
            if requeue in heard:
                signal.raise_signal(requeue)  # Submitit's handler ends this process.
        return "stopped"

    def _relayed(self) -> bytes:
        return self.relay.read_bytes() if self.relay else b""


@contextlib.contextmanager
def stopping_joblib(sweep: Sweep) -> Iterator[None]:
    """Let every job save before a signal ends the sweep.

    joblib kills all its workers, and their jobs, as soon as this process or one worker is interrupted. So the workers
    leave the terminal's session, and learn of a signal from a file.
    """
    import joblib
    from joblib.parallel import LokyBackend

    joblib.register_parallel_backend("loky", partial(LokyBackend, initializer=os.setsid))
    with tempfile.TemporaryDirectory() as folder:
        sweep.relay = relay = Path(folder, "signals")
        relay.touch()
        with caught_signals(tell=lambda heard: relay.write_bytes(bytes(heard))) as heard:
            try:
                yield
            finally:
                if heard:  # This also replaces a search's complaint that a stopped job has no result.
                    raise KeyboardInterrupt


def _requeue_signal() -> int:
    """The signal on which submitit queues this job again, or 0 outside submitit."""
    if "SUBMITIT_FOLDER" not in os.environ:
        return 0
    import submitit

    number = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
    return number if callable(signal.getsignal(number)) else 0  # Without a handler, the variable was only inherited.
