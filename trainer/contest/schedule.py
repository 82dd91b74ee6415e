"""Which runs a contest wants next. It is worked out afresh from the folder, so a resume needs nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from statistics import fmean
from typing import Any

from evaluation.stats.contest import Contest
from trainer.config import Config
from trainer.contest.design import Arm, Design, digest, folder_name
from trainer.contest.folder import ContestFolder
from trainer.contest.tuning import DIVERGED, LR, Setting, Trial, Tuning, tune
from trainer.keys import override
from trainer.system.run_config import EPISODE_KEYS, FORMAT_KEYS

Runs = dict[str, list[str]]  # each run's folder within the contest's, and its overrides
# One evaluation of the starting model serves all arms.
TRAIN = ["command=train", "train.baseline=false"]
NO_MODEL = ["checkpoint.models=none", "checkpoint.best_by=null"]


@dataclass(frozen=True)
class Finalist:
    name: str
    arm: Arm
    setting: Setting
    is_control: bool = False
    is_stressed: bool = False


class Schedule:
    def __init__(self, config: Config, design: Design, folder: ContestFolder, rewarded: list[Arm]) -> None:
        """`rewarded` has the arms that learn from rewards, of which one can serve as the control."""
        self.contest, self.design, self.folder, self.rewarded = config.contest, design, folder, rewarded
        self.tunings: dict[str, Tuning] = {}
        self.every = config.eval.every or 0  # the default curve is not in a contest's cost, or on its page
        # The starting model is asked as the arms ask it, and not as the run that it may have come from did.
        keys = [key.split(".") for key in (*FORMAT_KEYS, *EPISODE_KEYS, "prompt.max_tokens", "eval.max_new_tokens")]
        self.asking = [override(f"{section}.{name}", getattr(getattr(config, section), name)) for section, name in keys]

    def update(self) -> None:
        """Read the runs' results, store where the contest stands, and remove the checkpoints that it is done with."""
        design = self.design
        self.folder.check_inputs()
        for run in self._starts():  # where no arm is tuned, these are the first to show a metric that the task lacks
            self.folder.measured(run, 0, self.contest.metric)
        self.tunings = {
            arm.name: tune(arm.grid, arm.rounds, arm.widen, partial(self._score, arm)) for arm in design.arms
        }
        self.folder.save(
            steps=design.steps,
            seeds=design.seeds,
            tuning_seeds=design.tuning_seeds,
            allowance=design.allowance,
            tuning=[self._describe(arm) for arm in design.arms],
            start=list(self._starts()),
            finalists=[self._describe_finalist(one) for one in self._finalists()],
            rematches=[self._describe_finalist(one) | {"rival": rival} for rival, one in self._rematches()],
        )
        self._tidy()

    def wanted(self) -> Runs:
        """One arm's tuning comes before the next's, so that few checkpoints wait on the disk. Only once every
        setting is chosen does a run evaluate on the test set."""
        if finalists := self._finalists():
            return self._left([]) or self._left(finalists) or self._left(self._due_rematches())
        return {
            run: self._trial_overrides(arm, trial, seed)
            for arm in self.design.arms
            for trial in self.tunings[arm.name].wanted
            for seed, run in self._tuning_runs(arm, trial.setting).items()
            if self.folder.score(run, trial.steps, self.contest.metric) is None
        }

    def steps_done(self) -> int:
        tuned = sum(tuning.steps for tuning in self.tunings.values()) * len(self.design.tuning_seeds)
        return tuned + self.design.steps * sum(map(self.folder.ended, self._final_runs()))

    def _left(self, finalists: list[Finalist]) -> Runs:
        runs = self._starts()
        for seed in self.design.seeds:
            runs |= {self._final_run(one, seed): self._final_overrides(one, seed) for one in finalists}
        return {run: overrides for run, overrides in runs.items() if not self.folder.ended(run)}

    def _score(self, arm: Arm, setting: Setting, steps: int) -> float | None:
        found = [self.folder.score(run, steps, self.contest.metric) for run in self._tuning_runs(arm, setting).values()]
        scores = [score for score in found if score is not None]
        return fmean(scores) if len(scores) == len(found) else None

    def _tuning_runs(self, arm: Arm, setting: Setting) -> dict[int, str]:
        # A run cannot go back to an earlier step, so under another design an arm is tuned afresh.
        contest = self.contest
        validation = contest.holdout, contest.holdout_samples, contest.metric, contest.tuning_seeds
        plan = digest((arm.grid, arm.rounds, arm.widen, *validation))
        place = f"tuning/{folder_name(arm.name)}-{plan}"
        return {seed: f"{place}/{_run_name(setting, seed)}" for seed in self.design.tuning_seeds}

    def _trial_overrides(self, arm: Arm, trial: Trial, seed: int) -> list[str]:
        own = [f"seed={seed}", f"train.holdout={self.contest.holdout}", f"train.stop_after={trial.steps}"]
        own += [f"eval.samples={samples}"] if (samples := self.contest.holdout_samples) else []
        may_go_on = str(trial.steps < arm.rounds[-1]).lower()
        saving = [f"checkpoint.final={may_go_on}", "checkpoint.keep=1", *NO_MODEL]
        return [*arm.with_setting(trial.setting), *TRAIN, *own, "eval.every=0", *saving]

    def _finalists(self) -> list[Finalist]:
        """None until every arm is tuned. The control is the arm that did best on validation, with shuffled rewards."""
        best = {name: tuning.best for name, tuning in self.tunings.items() if tuning.best}
        if len(best) < len(self.design.arms):
            return []
        finalists = [Finalist(arm.label, arm, best[arm.name].setting) for arm in self.design.arms]
        if stress := self.design.stress:
            for arm in self.design.arms:
                # One rate for rivals, or the one that happened to choose the lowest would seem the most stable.
                alike = [arm, *(other for other in self.design.arms if LR in arm.shared_keys(other))]
                highest = max(float(best[one.name].setting[LR]) for one in alike)
                setting = best[arm.name].setting | {LR: f"{highest * stress:.6g}"}
                finalists.append(Finalist(f"{arm.label}, high rate", arm, setting, is_stressed=True))
        if self.design.control:
            scores = {name: DIVERGED if trial.score is None else trial.score for name, trial in best.items()}
            arm = max(self.rewarded, key=lambda arm: scores[arm.name])
            finalists.append(Finalist(f"control ({arm.label})", arm, best[arm.name].setting, is_control=True))
        return finalists

    def _rematches(self) -> Iterator[tuple[str, Finalist]]:
        """Each arm at what a rival chose from the same grid, with that rival's name. Validation alone fixes these."""
        chosen = [one for one in self._finalists() if not (one.is_control or one.is_stressed)]
        for one, rival in permutations(chosen, 2):
            setting = one.setting | {key: rival.setting[key] for key in one.arm.shared_keys(rival.arm)}
            if setting != one.setting:
                yield rival.name, Finalist(one.name, one.arm, setting)

    def _due_rematches(self) -> list[Finalist]:
        due = Contest(self.folder.path).rematches
        return [one for rival, one in self._rematches() if (rival, one.name) in due]

    def _starts(self) -> Runs:
        evaluate = ["command=evaluate", *NO_MODEL, "teacher.name=null", *self.asking]
        return {f"start/seed={seed}": [*evaluate, f"seed={seed}"] for seed in self.design.seeds}

    def _final_run(self, one: Finalist, seed: int) -> str:
        return f"final/{'control,' * one.is_control}{folder_name(one.arm.name)}/{_run_name(one.setting, seed)}"

    def _final_runs(self) -> Iterator[str]:
        return (self._final_run(one, seed) for one in self._finalists() for seed in self.design.seeds)

    def _final_overrides(self, one: Finalist, seed: int) -> list[str]:
        own = [
            f"seed={seed}",
            "checkpoint.final=false",
            f"eval.every={self.every}",
            *["reward.shuffle=true"] * one.is_control,
        ]
        return [*one.arm.with_setting(one.setting), *TRAIN, *own, *NO_MODEL * (not self.contest.keep_models)]

    def _describe(self, arm: Arm) -> dict[str, Any]:
        tuning = self.tunings[arm.name]
        trials = [
            {
                "setting": trial.setting,
                "steps": trial.steps,
                "score": None if trial.score == DIVERGED else trial.score,
                "runs": list(self._tuning_runs(arm, trial.setting).values()),
            }
            for trial in tuning.trials
            if trial.score is not None
        ]
        return {
            "arm": arm.label,
            "method": arm.short,
            "rounds": arm.rounds,
            "spent": tuning.steps * len(self.design.tuning_seeds),
            "best": tuning.best.setting if tuning.best else None,
            "flags": tuning.flags,
            "trials": trials,
        }

    def _describe_finalist(self, one: Finalist) -> dict[str, Any]:
        runs = [self._final_run(one, seed) for seed in self.design.seeds]
        facts = {"method": one.arm.short, "updates": one.arm.updates, "setting": one.setting}
        return {"arm": one.name, **facts, "control": one.is_control, "stressed": one.is_stressed, "runs": runs}

    def _tidy(self) -> None:
        for arm in self.design.arms:
            tuning = self.tunings[arm.name]
            latest = max((trial.steps for trial in tuning.trials), default=0)
            alive = [trial.setting for trial in tuning.trials if trial.steps == latest and not tuning.best]
            for trial in tuning.trials:
                if trial.setting not in alive:
                    self.folder.remove_checkpoints(self._tuning_runs(arm, trial.setting).values())
        again = (self._final_run(one, seed) for _, one in self._rematches() for seed in self.design.seeds)
        self.folder.remove_checkpoints(filter(self.folder.ended, [*self._final_runs(), *again]))


def _run_name(setting: Setting, seed: int) -> str:
    return folder_name(",".join(f"{key}={value}" for key, value in setting.items())) + f",seed={seed}"
