"""Run a contest's trials as jobs of a sweep, under Tether's launcher or any other."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from rewards.errors import UserError
from trainer.cli.compose import Job, Plan, compose_job
from trainer.cli.files import composing
from trainer.cli.overrides import read_overrides
from trainer.cli.sweep import Program, new_python, run_jobs, share_machine
from trainer.config import Config, warn_of_unread
from trainer.contest.design import plan_contest
from trainer.contest.schedule import Runs
from trainer.contest.tuning import settings

log = logging.getLogger(__name__)


@dataclass
class ContestLauncher:
    plan: Plan
    folder: Path
    hand_over: Callable[[Plan], None] | None = None  # It gives a batch of jobs to a launcher that is not Tether's.
    program: Program = new_python

    def __post_init__(self) -> None:
        self.slots = None if self.hand_over else self.plan.jobs[0].config.sweep.parallel

    def job(self, overrides: list[str], name: str = "") -> Job:
        with composing(self.plan.files):
            chosen = read_overrides([*self.plan.jobs[0].overrides, *overrides])
            return replace(compose_job(replace(self.plan, is_sweep=False), chosen), name=name)

    def config(self, overrides: list[str]) -> Config:
        return self.job(overrides).config

    def launch(self, runs: Runs) -> tuple[list[str], bool]:
        batch = replace(self.plan, jobs=[self.job(overrides, name) for name, overrides in runs.items()])
        if self.hand_over is None:
            # A job gets the same share of the machine in a batch of any size, so that all arms round and time alike.
            slots = share_machine(batch.jobs * (self.slots or 1))
            outcomes, cut_short = run_jobs(batch, self.folder, slots, self.program)
            return [name for name, ending in outcomes.items() if ending.startswith("failed")], cut_short
        try:
            self.hand_over(batch)
        except UserError as error:  # The launcher reports only its first failure, which may be a run that diverged.
            log.warning("%s", error)
            return list(runs), False
        return [], False


def with_arms(plan: Plan) -> Plan:
    """Add a job for each setting of each arm of a contest, so that all its files and code can be checked or shipped."""
    launcher, jobs = ContestLauncher(plan, Path()), list(plan.jobs)
    for arm in plan_contest(plan.jobs[0].config).arms if plan.is_contest else ():
        try:
            own = [launcher.job(["command=train", *arm.with_setting(one)]) for one in settings(arm.grid)]
        except UserError as error:
            raise UserError(f"contest.methods, {arm.name}: {error}") from None
        typed = {key: f"{key} of {arm.name}" for key in own[0].given if f"{key}=" in arm.method}
        warn_of_unread([(job.config, typed) for job in own])
        jobs += own
    return replace(plan, jobs=jobs)
