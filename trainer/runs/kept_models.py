"""The models of a run's evaluations, kept in `eval/step-N/model/` as `checkpoint.models` asks."""

import json
import math
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluation.files.keys import flatten
from evaluation.files.runs import MEAN
from evaluation.metrics.names import KINDS, REWARD, reported_ks
from rewards.errors import UserError
from trainer.config import Config, EvalConfig
from trainer.system.disk import numbered


def metric_names(settings: EvalConfig, rewarded: Collection[str] = ()) -> list[str]:
    """List the dotted keys of the metrics in results.json. `rewarded` names the sets that have no verifier."""
    first, *_ = each = [
        [REWARD] if label in rewarded else [f"{kind}{k}" for kind in KINDS for k in reported_ks(one.samples)]
        for label, one in settings.every_set().items()
    ]
    if not settings.sets:
        return first
    mean = [f"{MEAN}.{name}" for name in first if all(name in names for names in each)]
    by_set = zip(settings.every_set(), each, strict=True)
    return [*first, *mean, *(f"sets.{label}.{name}" for label, names in by_set for name in names)]


def choose_metric(config: Config, held_out: bool = True, rewarded: Collection[str] = ()) -> str | None:
    """Return the metric that ranks the run's evaluations, or None if the run keeps none of their models."""
    models, wanted = config.checkpoint.models, config.checkpoint.best_by
    if config.command not in ("train", "sft") or models == "none" or (models == "last" and wanted is None):
        return None
    sft = config.command == "sft"
    sampled = config.sft.evaluate if sft else bool(config.eval.name or config.eval.path)
    known = ["NLL"] if sft and held_out and config.sft.holdout != 0 else []
    if sampled:
        validates = config.train.holdout and not sft
        settings = replace(config.eval, sets={}, label="validation") if validates else config.eval
        known += metric_names(settings, rewarded)
    if not known:
        key = f"checkpoint.best_by={wanted}" if models == "last" else f"checkpoint.models={models}"
        remedy = "set sft.holdout above 0" if sft else "choose an eval set or set eval.path"
        raise UserError(f"{key} needs evaluations, and this run has none; {remedy}")
    metric = next((name for name in known if name.lower() == (wanted or known[0]).lower()), None)
    if metric is None:
        raise UserError(f"checkpoint.best_by={wanted} is not measured by this run; use one of {', '.join(known)}")
    return None if models == "last" else metric


class KeptModels:
    """Only rank 0 calls these methods. They read all from the folder, so they need no state on a resume."""

    def __init__(self, run_folder: Path, only_best: bool, metric: str) -> None:
        self.evaluations, self.only_best, self.metric = run_folder / "eval", only_best, metric

    def wants(self, step: int) -> bool:
        """Say whether the model of this step's finished evaluation is still to be written."""
        kept = self._kept()
        return step not in kept and (not self.only_best or self._best([*kept, step]) == step)

    def prune(self, safe_step: int) -> None:
        """Remove all but the best model. A kill undoes the steps after `safe_step`, so the best up to it stays."""
        if not self.only_best:
            return
        kept = self._kept()
        staying = self._best(kept), self._best([step for step in kept if step <= safe_step])
        for step, folder in numbered(self.evaluations).items():
            trash = folder / ".export"
            if step in kept and step not in staying:
                trash.mkdir(exist_ok=True)
                for path in [*folder.glob("adapter"), folder / "model"]:
                    path.rename(trash / path.name)  # After the renaming, a kill cannot leave half a model.
            shutil.rmtree(trash, ignore_errors=True)

    def best(self) -> dict[str, Any] | None:
        """Describe the best model for the run's results.json."""
        if (step := self._best(self._kept())) is None:
            return None
        return {"step": step, "metric": self.metric, "value": self._value(step), "model": f"eval/step-{step}/model"}

    def _kept(self) -> list[int]:
        folders = numbered(self.evaluations).items()
        return [step for step, path in folders if (path / "model").is_dir() and (path / "results.json").exists()]

    def _best(self, steps: list[int]) -> int | None:
        """Return the step with the best metric, and the latest one if several are equal."""
        sign = -1 if self.metric == "NLL" else 1

        def rank(step: int) -> tuple[float, int]:
            score = sign * self._value(step)
            return score if math.isfinite(score) else -math.inf, step

        return max(steps, key=rank, default=None)

    def _value(self, step: int) -> float:
        value = flatten(json.loads((self.evaluations / f"step-{step}" / "results.json").read_text())).get(self.metric)
        return math.nan if value is None else value
