"""Decide which runs a contest needs next. That is worked out afresh from the folder, so a resume needs nothing else."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import permutations, product
from statistics import fmean
from typing import Any

from evaluation.stats.contest import Contest
from trainer.config import Config, override
from trainer.contest.design import Arm, Design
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
    def __init__(self, config: Config, design: Design, folder: ContestFolder, rewarded: list[Arm]) -> None:
        """`rewarded` has the arms that learn from rewards, of which one can serve as the control."""
        self.contest, self.design, self.folder, self.rewarded = config.contest, design, folder, rewarded
        self.tunings: dict[str, Tuning] = {}
        self.every = config.eval.every or 0  # A contest neither pays for the default curve nor shows it.
        # The starting model is prompted as the arms are, and not as it was in the run that it may have come from.
        keys = [key.split(".") for key in (*FORMAT_KEYS, *EPISODE_KEYS, "prompt.max_tokens", "eval.max_new_tokens")]
        self.asking = [override(f"{section}.{name}", getattr(getattr(config, section), name)) for section, name in keys]

    def update(self) -> None:
        """Read the runs' results, store where the contest stands, and remove the checkpoints that it is done with."""
        design = self.design
        self.folder.check_inputs()
        for run in self._starts():  # If no arm is tuned, only these runs can show early that the task lacks the metric.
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
        """List the runs that are due. No run evaluates on the test set until every arm's setting is chosen.

        The arms are tuned one after another, so that few checkpoints wait on the disk.
        """
        if finalists := self._finalists():
            return self._left([]) or self._left(finalists) or self._left(self._due_rematches())
        return {
            run: self._trial_overrides(arm, trial.setting, trial.steps, seed)
            for arm in self.design.arms
            for trial in self.tunings[arm.name].wanted
            for seed, run in self._tuning_runs(arm, trial.setting).items()
            if self.folder.score(run, trial.steps, self.contest.metric) is None
        }

    def steps_done(self) -> int:
        tuned = sum(tuning.steps for tuning in self.tunings.values()) * len(self.design.tuning_seeds)
        return tuned + self.design.steps * sum(map(self.folder.ended, self._final_runs(self._finalists())))

    def _left(self, finalists: list[Finalist]) -> Runs:
        """List the evaluations of the starting model, and the finalists' runs, that have not ended."""
        runs = self._starts() | self._final_runs(finalists)
        return {run: overrides for run, overrides in runs.items() if not self.folder.ended(run)}

    def _score(self, arm: Arm, setting: Setting, steps: int) -> float | None:
        found = [self.folder.score(run, steps, self.contest.metric) for run in self._tuning_runs(arm, setting).values()]
        scores = [score for score in found if score is not None]
        return fmean(scores) if len(scores) == len(found) else None

    def _tuning_runs(self, arm: Arm, setting: Setting) -> dict[int, str]:
        # A run cannot go back to an earlier step, so under another design an arm is tuned afresh.
        contest = self.contest
        validation = contest.holdout, contest.holdout_samples, contest.metric, contest.tuning_seeds
        plan = _digest((arm.grid, arm.rounds, arm.widen, *validation))
        place = f"tuning/{_folder_name(arm.name)}-{plan}"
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
            arm = max(self.rewarded, key=lambda arm: scores[arm.name])
            finalists.append(Finalist(f"control ({arm.label})", arm, best[arm.name].setting, is_control=True))
        return finalists

    def _rematches(self) -> Iterator[tuple[str, Finalist]]:
        """Yield each possible rematch: a rival's name, and an arm at the values that the rival chose from one grid."""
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

    def _final_runs(self, finalists: list[Finalist]) -> Runs:
        """List the finalists' runs, seed by seed."""
        runs = {}
        for seed, one in product(self.design.seeds, finalists):
            own = [f"seed={seed}", "checkpoint.final=false", f"eval.every={self.every}"]
            own += (["reward.shuffle=true"] if one.is_control else []) + ([] if self.contest.keep_models else NO_MODEL)
            own += [] if self.contest.keep_rollouts else NO_ROLLOUTS
            place = f"final/{'control,' if one.is_control else ''}{_folder_name(one.arm.name)}"
            runs[f"{place}/{_run_name(one.setting, seed)}"] = [*one.arm.with_setting(one.setting), *TRAIN, *own]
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
            "trials": trials,
        }

    def _describe_finalist(self, one: Finalist) -> dict[str, Any]:
        runs = list(self._final_runs([one]))
        facts = {"method": one.arm.short, "updates": one.arm.updates, "setting": one.setting}
        return {"arm": one.name, **facts, "control": one.is_control, "stressed": one.is_stressed, "runs": runs}

    def _tidy(self) -> None:
        """Remove the checkpoints of the settings that have been dropped, and of the final runs that have ended."""
        for arm in self.design.arms:
            tuning = self.tunings[arm.name]
            latest = max((trial.steps for trial in tuning.trials), default=0)
            alive = [trial.setting for trial in tuning.trials if trial.steps == latest and not tuning.best]
            for trial in tuning.trials:
                if trial.setting not in alive:
                    self.folder.remove_checkpoints(self._tuning_runs(arm, trial.setting).values())
        final = self._final_runs([*self._finalists(), *(one for _, one in self._rematches())])
        self.folder.remove_checkpoints(filter(self.folder.ended, final))


def _run_name(setting: Setting, seed: int) -> str:
    return _folder_name(",".join(f"{key}={value}" for key, value in setting.items())) + f",seed={seed}"


def _folder_name(text: str) -> str:
    """Make a safe name for a folder. A name that had to be changed gets a hash, which keeps it apart from others."""
    name = text.replace(", ", ",").replace(" ", "_")
    safe = re.sub(r"[^A-Za-z0-9=,.+_-]+", "_", name)[:100]
    return name if safe == name else f"{safe}-{_digest(text)}"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
