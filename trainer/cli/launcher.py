"""A sweep as Hydra's launchers see it. Under any of them, each job gets a process of its own."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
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
from trainer.cli.compose import Job, Plan, compose_batch
from trainer.cli.objective import read_objective
from trainer.cli.sweep import caught_signals, outcome, read_results, slots, start


def check_launcher(plan: Plan) -> None:
    typed = {item.key_or_group: item.input_line for item in plan.overrides}
    if not (plan.is_sweep or plan.is_contest):
        for group in ("hydra/launcher", "hydra/sweeper"):
            if group in typed and "hydra.mode" not in typed:  # or a job meant for a cluster would train right here
                raise UserError(f"{typed[group]} takes effect only in a sweep; add -m")
        return
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        what = "command=contest" if plan.is_contest else "-m"
        raise UserError(
            f"{what} cannot run under torchrun or accelerate launch; use sweep.parallel, or launch each job"
        )
    if plan.launcher == "tether":
        slots(plan.jobs)
    elif plan.jobs[0].config.sweep.parallel > 1:
        raise UserError(f"sweep.parallel is for Tether's own launcher; hydra/launcher={plan.launcher} has its own keys")
    if plan.launcher == "submitit_slurm" and not shutil.which("srun"):
        raise UserError("hydra/launcher=submitit_slurm finds no Slurm here; run it on the cluster's login node")
    if plan.tree.hydra.sweeper.get("storage") and (version("optuna")[0], version("sqlalchemy")[0]) == ("2", "2"):
        raise UserError("hydra.sweeper.storage: Optuna 2 cannot use SQLAlchemy 2; pip install 'sqlalchemy<2' alembic")
    for key in ("nodes", "tasks_per_node"):
        if plan.tree.hydra.launcher.get(key, 1) != 1:
            raise UserError(f"hydra.launcher.{key} must be 1: a sweep's job is one process, on one GPU at most")


@dataclass
class Sweep:
    """Hydra's task function. Another launcher pickles it, and calls it once for each job, maybe on another machine."""

    plan: Plan
    folder: Path
    ended: dict[str, str] = field(default_factory=dict)  # the outcomes, which only Tether's launcher learns
    relay: Path | None = None  # under joblib, a file with a byte for each signal that the sweep has got

    def __call__(self, _: DictConfig) -> float | None:
        settings: Any = HydraConfig.get()
        job = self._job(settings)
        job.identity += [f"~hydra.callbacks.{name}" for name in settings.callbacks]  # the launcher calls them
        # A search may draw the same values twice. The second job then waits, and finds the run finished.
        with FileLock(self.folder / job.name / ".trial.lock") if self.plan.searches else contextlib.nullcontext():
            result = self._run(job)
        return self.result(job, result)

    def job_folder(self, *, _root_: DictConfig) -> str:
        """The resolver behind hydra.sweep.subdir."""
        return self._job(_root_.hydra).name

    def result(self, job: Job, ending: str) -> float | None:
        if ending.startswith("failed"):
            raise UserError(f"job {job.name} {ending}")
        objective = job.config.sweep.objective
        return read_objective(objective, self.folder / job.name) if objective else None

    def outcomes(self, plan: Plan) -> dict[str, str]:
        if plan.launcher == "tether":
            waiting = {} if plan.searches or not self.ended else {job.name: "not started" for job in plan.jobs}
            return waiting | self.ended
        found = sorted(file.parent.name for file in self.folder.glob("*/results.json"))
        names = found if plan.searches else [job.name for job in plan.jobs if (self.folder / job.name).exists()]
        done = {name: read_results(self.folder / name).get("finished") for name in names}
        checked = {name: (self.folder / name / "preflight.json").exists() for name in names}
        return {name: "finished" if done[name] or checked[name] else "not finished" for name in names}

    def _job(self, settings: Any) -> Job:
        lines: Any = OmegaConf.to_container(settings.overrides.task)
        (job,) = compose_batch(self.plan, [lines], settings.job.num, settings.job.id)
        if isinstance(job, UserError):
            raise job
        return job

    def _run(self, job: Job) -> str:
        """Submitit ignores SIGTERM, and queues a job again on a signal of its own. On either, the run first saves."""
        requeue = _requeue_signal()
        while not self._relayed():
            with caught_signals(*filter(None, [requeue])) as heard:
                process = start(job, self.plan, self.folder, {}, to_file=False, ignore=requeue)
                passed_on = 0
                while process.poll() is None:
                    for number in [*heard, *self._relayed()][passed_on:]:
                        process.send_signal(signal.SIGTERM if number == requeue else number)
                        passed_on += 1
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(0.05)
            result = outcome(process.returncode, self.folder / job.name, job.config.command, bool(heard))
            if self._relayed():
                break
            if heard and (not requeue or signal.SIGINT in heard):
                raise KeyboardInterrupt
            if not heard or result == "finished":
                return result
            if requeue in heard:
                signal.raise_signal(requeue)  # submitit's handler ends this process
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
                if heard:  # this also takes the place of a search's complaint that a stopped job has no result
                    raise KeyboardInterrupt


def _requeue_signal() -> Any:
    if "SUBMITIT_FOLDER" not in os.environ:
        return None
    import submitit

    number = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
    return number if callable(signal.getsignal(number)) else None  # the variable may only be inherited
