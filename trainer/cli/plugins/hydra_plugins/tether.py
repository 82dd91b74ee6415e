"""The default launcher, which runs `sweep.parallel` jobs at once on this machine.

Hydra takes a launcher only from its `hydra_plugins` namespace. This folder is on the path only during a sweep, so that
other Hydra programs do not import Tether.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher

from rewards.errors import UserError
from trainer.cli.compose import compose_trial
from trainer.cli.sweep import exit_status, run_jobs, share_machine


class ProcessLauncher(Launcher):
    def setup(self, *, task_function: Any, **_: Any) -> None:
        self.sweep = task_function

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        sweep, plan, jobs = self.sweep, self.sweep.plan, {}
        returns = [JobReturn(overrides=lines, status=JobStatus.COMPLETED) for lines in job_overrides]
        for index, lines in enumerate(job_overrides):
            try:
                jobs[index] = compose_trial(plan, lines, initial_job_idx + index)
            except UserError as error:
                returns[index].return_value, returns[index].status = error, JobStatus.FAILED
        if distinct := list({job.name: job for job in jobs.values()}.values()):  # A search may draw values twice.
            outcomes, cut_short = run_jobs(replace(plan, jobs=distinct), sweep.folder, share_machine(distinct))
            sweep.ended |= outcomes
            if cut_short:
                raise SystemExit(exit_status(sweep.ended))  # A sweeper cannot be stopped in any other way.
        for index, job in jobs.items():
            try:
                if plan.searches or sweep.ended[job.name] == "finished":  # A grid's summary reports its failures.
                    returns[index].return_value = sweep.result(job, sweep.ended[job.name])
            except UserError as error:
                returns[index].return_value, returns[index].status = error, JobStatus.FAILED
        return returns
