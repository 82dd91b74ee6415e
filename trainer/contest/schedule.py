"""Decide which runs a contest needs next. That is worked out afresh from the folder, so a resume needs nothing else."""

import hashlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import permutations, product
from statistics import fmean
from typing import Any

from evaluation.stats.contest import Contest
from trainer.config import Config, override
from trainer.contest.arms import Arm
from trainer.contest.budget import Budget
from trainer.contest.design import Design
from trainer.contest.folder import ContestFolder
from trainer.contest.tuning import DIVERGED, LR, Setting, Tuning, tune
from trainer.system.run_config import EPISODE_KEYS, FORMAT_KEYS

Runs = dict[str, list[str]]  # This maps each run's folder, within the contest's folder, to its overrides.
NO_ROLLOUTS = ["checkpoint.rollouts_gb=0"]  # A contest has many runs, each of which could fill its bound.
TRAIN = ["command=train", "train.baseline=false"]  # One evaluation of the starting model serves all arms.
NO_MODEL = ["checkpoint.models=none", "checkpoint.best_by=null"]


@dataclass(frozen=True)
class Finalist:
    """An arm at a fixed setting, which is trained once for each reported seed."""

    name: str
    arm: Arm
    setting: Setting
    is_control: bool = False
    is_stressed: bool = False


class Schedule:
    def __init__(
        self,
        config: Config,
        design: Design,
        folder: ContestFolder,
        rewarded: list[str],
        allowed: Callable[[Arm, Setting], bool],
    ) -> None:
        """`rewarded` names the arms that can serve as the control. `allowed` checks a setting beyond an arm's grid."""
        self.contest, self.design, self.folder = config.contest, design, folder
        self.rewarded, self.allowed = rewarded, allowed
        self.tunings: dict[str, Tuning] = {}
        self.wanted: Runs = {}  # These runs are due, and the budget allows them.
        self.budget: Budget | None = None
        self.every = config.eval.every or 0  # A contest neither pays for the default curve nor shows it.
        # The starting model is prompted as the arms are, and not as it was in the run that it may have come from.
        keys = [key.split(".") for key in (*FORMAT_KEYS, *EPISODE_KEYS, "prompt.max_tokens", "eval.max_new_tokens")]
        self.asking = [override(f"{section}.{name}", getattr(getattr(config, section), name)) for section, name in keys]

    def update(self) -> None:
        """Read the runs' results, store where the contest stands, and remove the checkpoints that it is done with."""
        design, folder = self.design, self.folder
        folder.check_inputs()
        for run in self._starts():  # If no arm is tuned, only these runs can show early that the task lacks the metric.
            folder.measured(run, 0, self.contest.metric)
        for arm in design.arms:
            score, allowed = partial(self._score, arm), partial(self.allowed, arm.trained)
            self.tunings[arm.name] = tune(arm.grid, arm.rounds, arm.widen, score, self.contest.adaptive, allowed)
        done = folder.steps_done(design.steps)
        self.budget = self.budget or Budget(self.contest, folder.record["spent"], sum(done.values()))
        folder.save(
            steps=design.steps,
            tuning_seeds=design.tuning_seeds,
            allowance=design.allowance,
            tuning=[self._describe(arm) for arm in design.arms],
            start=list(self._starts()),
            finalists=[self._describe_finalist(one) for one in self._finalists()],
            rematches=[self._describe_finalist(one) | {"rival": rival} for rival, one in self._rematches()],
            spent=self.budget.count(sum(done.values())),
        )
        self.wanted, steps = self._due(done)
        if self.wanted and not self.budget.allows(steps):
            self.wanted = {}
            folder.save(out_of_budget=True)
        self._tidy()

    def _due(self, done: dict[str, int]) -> tuple[Runs, int]:
        """List the runs that are due, and count their steps. No run sees the test set until every setting is chosen.

        The arms are tuned one after another, so that few checkpoints wait on the disk.
        """
        if finalists := self._finalists():
            due = Contest(self.folder.path).wanted
            starts, final = self._starts(), self._final_runs([*finalists, *(one for _, one in self._rematches())])
            if next(iter(starts)) in due:  # The starting model goes first, to show a fault in the test set at once.
                final = {}
            runs = {run: overrides for run, overrides in (starts | final).items() if run in due}
            return runs, self.design.steps * len(runs.keys() & final.keys())
        runs, steps = {}, 0
        for arm in self.design.trained:
            for trial in self.tunings[arm.name].wanted:
                for seed, run in self._tuning_runs(arm, trial.setting).items():
                    if self.folder.score(run, trial.steps, self.contest.metric) is None:
                        runs[run] = self._trial_overrides(arm, trial.setting, trial.steps, seed)
                        steps += trial.steps - done.get(run, 0)
        return runs, steps

    def _score(self, arm: Arm, setting: Setting, steps: int) -> float | None:
        found = [self.folder.score(run, steps, self.contest.metric) for run in self._tuning_runs(arm, setting).values()]
        scores = [score for score in found if score is not None]
        return fmean(scores) if len(scores) == len(found) else None

    def _tuning_runs(self, arm: Arm, setting: Setting) -> dict[int, str]:
        # A run cannot go back to an earlier step, so under another design an arm is tuned afresh.
        contest = self.contest
        validation = contest.holdout, contest.holdout_samples, contest.metric, contest.tuning_seeds
        plan = _digest((arm.grid, arm.rounds, arm.extra, *validation))
        place = f"tuning/{_folder_name(arm.trained.name)}-{plan}"
        return {seed: f"{place}/{_run_name(setting, seed)}" for seed in self.design.tuning_seeds}

    def _trial_overrides(self, arm: Arm, setting: Setting, steps: int, seed: int) -> list[str]:
        own = [f"seed={seed}", f"train.holdout={self.contest.holdout}", f"train.stop_after={steps}"]
        own += [f"eval.samples={samples}"] if (samples := self.contest.holdout_samples) else []
        may_go_on = str(steps < arm.rounds[-1]).lower()
        saving = [f"checkpoint.final={may_go_on}", "checkpoint.keep=1", *NO_MODEL, *NO_ROLLOUTS]
        return [*arm.with_setting(setting), *TRAIN, *own, "eval.every=0", *saving]

    def _finalists(self) -> list[Finalist]:
        """List the finalists once every arm is tuned. The control is the best arm, with its rewards shuffled."""
        best = {name: tuning.best for name, tuning in self.tunings.items() if tuning.best}
        if len(best) < len(self.design.arms):
            return []
        finalists = [Finalist(arm.label, arm, best[arm.name].setting) for arm in self.design.arms]
        if stress := self.design.stress:
            for arm in self.design.arms:
                # Rivals share one high rate. Otherwise the arm that chose the lowest rate would seem the most stable.
                alike = [arm, *(other for other in self.design.arms if LR in arm.shared_keys(other))]
                highest = max(float(best[one.name].setting[LR]) for one in alike)
                setting = best[arm.name].setting | {LR: f"{highest * stress:.6g}"}
                finalists.append(Finalist(f"{arm.label}, high rate", arm, setting, is_stressed=True))
        if self.design.control:
            scores = {name: DIVERGED if trial.score is None else trial.score for name, trial in best.items()}
            arm = max((arm for arm in self.design.arms if arm.name in self.rewarded), key=lambda arm: scores[arm.name])
            finalists.append(Finalist(f"control ({arm.label})", arm, best[arm.name].setting, is_control=True))
        return finalists

    def _rematches(self) -> Iterator[tuple[str, Finalist]]:
        """Yield each possible rematch: a rival's name, and an arm at the values that the rival chose from one grid."""
        chosen = [one for one in self._finalists() if not (one.is_control or one.is_stressed)]
        for one, rival in permutations(chosen, 2):
            setting = one.setting | {key: rival.setting[key] for key in one.arm.shared_keys(rival.arm)}
            if setting != one.setting:
                yield rival.name, Finalist(one.name, one.arm, setting)

    def _starts(self) -> Runs:
        evaluate = ["command=evaluate", *NO_MODEL, "teacher.name=null", *self.asking]
        return {f"start/seed={seed}": [*evaluate, f"seed={seed}"] for seed in self.design.seeds}

    def _final_runs(self, finalists: list[Finalist]) -> Runs:
        """List the finalists' runs, seed by seed."""
        runs = {}
        for seed, one in product(self.design.seeds, finalists):
            own = [f"seed={seed}", "checkpoint.final=false", f"eval.every={self.every}"]
            own += (["reward.shuffle=true"] if one.is_control else []) + ([] if self.contest.keep_models else NO_MODEL)
            own += [] if self.contest.keep_rollouts else NO_ROLLOUTS
            arm = one.arm.trained
            place = f"final/{'control,' if one.is_control else ''}{_folder_name(arm.name)}"
            runs[f"{place}/{_run_name(one.setting, seed)}"] = [*arm.with_setting(one.setting), *TRAIN, *own]
        return runs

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
            "curve": tuning.curve,
            "same_as": arm.same_as and arm.same_as.label,
            "trials": trials,
        }

    def _describe_finalist(self, one: Finalist) -> dict[str, Any]:
        runs = list(self._final_runs([one]))
        facts = {"method": one.arm.short, "updates": one.arm.updates, "setting": one.setting}
        return {"arm": one.name, **facts, "control": one.is_control, "stressed": one.is_stressed, "runs": runs}

    def _tidy(self) -> None:
        """Remove the checkpoints of the settings that have been dropped, and of the final runs that have ended."""
        for arm in self.design.trained:
            tuning = self.tunings[arm.name]
            latest = max((trial.steps for trial in tuning.trials), default=0)
            alive = [trial.setting for trial in tuning.trials if trial.steps == latest and not tuning.best]
            for trial in tuning.trials:
                if trial.setting not in alive:
                    self.folder.remove_checkpoints(self._tuning_runs(arm, trial.setting).values())
        self.folder.remove_checkpoints(filter(self.folder.ended, self.folder.names("final")))


def _run_name(setting: Setting, seed: int) -> str:
    return _folder_name(",".join(f"{key}={value}" for key, value in setting.items())) + f",seed={seed}"


def _folder_name(text: str) -> str:
    """Make a safe name for a folder. A name that had to be changed gets a hash, which keeps it apart from others."""
    name = text.replace(", ", ",").replace(" ", "_")
    safe = re.sub(r"[^A-Za-z0-9=,.+_-]+", "_", name)[:100]
    return name if safe == name else f"{safe}-{_digest(text)}"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
