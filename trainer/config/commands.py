"""The sections of single commands (`sft`, `diagnose`, `contest`, `sweep`), and of what a run leaves behind."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from trainer.config.facts import RESUME, SEEDS, Section, key, only, when
from trainer.config.ranges import Count, Name, Natural, NonNegative, Positive, Seed, must_be
from trainer.config.reading import NO_MODEL

if TYPE_CHECKING:
    from trainer.config.root import Config

TEST_FILE = when(lambda config: config.sft.test_path, "sft.test_path takes its place")


@dataclass
class SFTConfig(Section):
    batch_size: Count = key(32, "The examples in each update")
    holdout: Natural | None = key(None, "How many examples to validate on; null is a tenth, and at most 500")
    max_length: Annotated[int, Field(ge=2)] = key(2048, "Examples of more tokens than this are cut, and counted")
    split_seed: Seed = key(1234, "The seed that chooses the validation examples")
    test_split: Name | None = key(None, "A split of the Hub set to score once, at the end", unread=[TEST_FILE])
    test_path: Name | None = key(None, "A local file to score in place of that split", may_differ=RESUME, input="file")
    evaluate: bool = key(False, "Also measure Pass@k; naming an evaluation set turns this on", may_differ=SEEDS)


NAME_THE_MODEL = [
    when(lambda config: config.command == "evaluate", "to evaluate a checkpoint, name it in model.name"),
    when(lambda config: config.command != "diagnose", "to start from a checkpoint, name it in model.name"),
]


@dataclass
class DiagnoseConfig(Section):
    batch: Name | None = key(
        None, "The folder of an earlier diagnosis, whose batch is replayed", unread=[only("diagnose")], input="folder"
    )
    checkpoint: Name | None = key(
        None, "A `checkpoints/step-N` folder to take the weights from", unread=NAME_THE_MODEL, input="folder"
    )


def _are_seeds(seeds: Any) -> bool:
    if not isinstance(seeds, list):
        return seeds is None or (type(seeds) is int and 2 <= seeds <= 10_000)
    return all(type(seed) is int and 0 <= seed < 2**32 for seed in seeds) and len(set(seeds)) == len(seeds) > 1


SEED_LIST = must_be("a count of 2 or more, or a list of that many different seeds", _are_seeds)
METHOD_LIST = must_be("a list of one method or more", lambda methods: methods and all(map(str.strip, methods)))
NOT_EMPTY = must_be("a list of one number or more", bool)


@dataclass
class ContestConfig(Section):
    methods: Annotated[list[str], METHOD_LIST] = key(
        ["quatro", "gspo", "dppo", "grpo"], "The methods to compare, each a preset with any overrides of its own"
    )
    lrs: Annotated[list[Positive], NOT_EMPTY] | None = key(
        None, "The learning rates to try; null is `optim.lr` times 0.1, 0.3, 1, 3 and 10"
    )
    updates: Annotated[list[Count], NOT_EMPTY] | None = key(
        None, "Enter each method at each of these numbers of updates per rollout; null leaves `train.*` as it is"
    )
    challenger: Name | None = key(None, "The one method whose pairs are tested; null tests every pair")
    margin: Positive | None = key(None, "Arms that surely differ by less than this, in the metric's units, are equal")
    seeds: Annotated[Any, SEED_LIST] = key(
        None, "The most seeds of an arm: a list, or a count from `seed` on; null is 5, or as many as a budget allows"
    )
    min_seeds: Annotated[int, Field(ge=2)] = key(3, "The seeds of the first round, after which each round adds one")
    max_steps: Count | None = key(None, "Start no round that would take the whole contest beyond this many steps")
    max_hours: Positive | None = key(None, "The same limit in hours on the clock")
    max_dollars: Positive | None = key(None, "The same limit in dollars, at `contest.hourly_price`")
    hourly_price: Positive | None = key(None, "What the whole machine costs, in dollars an hour")
    adaptive: bool = key(
        True, "False trains every arm on all seeds at its best single trial's setting, and judges once", sticky=True
    )
    budget: Positive = key(4.0, "How much each arm may spend on tuning, counted in whole runs")
    widen: Natural = key(1, "How many values of each numeric key may be added beyond an edge of the grid")
    tuning_seeds: Count = key(1, "How many seeds each trial is averaged over")
    holdout: Count = key(128, "How many problems to keep out of training and validate on, while tuning")
    holdout_samples: Count | None = key(None, "The samples of each of those problems; null is `eval.samples`")
    metric: str = key("Pass@1", "The metric that chooses the settings and decides the verdicts")
    control: bool = key(True, "Also train the best arm with shuffled rewards")
    stress: Annotated[float, Field(gt=1)] | None = key(
        None, "Also train each arm at this multiple of the highest learning rate that it or a rival chose"
    )
    keep_models: bool = key(False, "Keep the `model/` of each final run")
    keep_rollouts: bool = key(False, "Keep the `rollouts/` of each final run")
    dry_run: bool = key(False, "Check the design, print its cost, and stop")

    def faults(self, config: "Config") -> Iterator[str]:
        if self.max_dollars and not self.hourly_price:
            yield "contest.max_dollars needs contest.hourly_price, which is what the whole machine costs an hour"

    def replaced_keys(self) -> dict[str, str]:
        """Give the keys that the contest sets for its runs, each with the reason why the user's value is unread."""
        replaced = {
            "method._target_": "contest.methods names the methods",
            "checkpoint.final": "a contest keeps none",
            "train.baseline": "a contest evaluates the starting model once a seed",
        }
        if not self.keep_rollouts:
            replaced["checkpoint.rollouts_gb"] = "contest.keep_rollouts is false"
        if not self.keep_models:
            replaced |= dict.fromkeys(("checkpoint.models", "checkpoint.best_by"), "contest.keep_models is false")
        if not self.adaptive:
            replaced["contest.min_seeds"] = "contest.adaptive is false"
        if self.lrs:
            replaced["optim.lr"] = "contest.lrs takes its place"
        if self.updates:
            replaced |= dict.fromkeys(("train.minibatches", "train.epochs"), "contest.updates takes its place")
        return replaced


@dataclass
class SweepConfig(Section):
    parallel: Count = key(1, "How many jobs run at once, each on a GPU of its own")
    objective: str | None = key(None, "The metric that a job returns to a sweeper such as Optuna")


KEEPS_LAST = when(lambda config: config.checkpoint.models == "last", "checkpoint.models=last picks no model")


@dataclass
class CheckpointConfig(Section):
    every: Natural = key(50, "The steps between checkpoints; 0 saves only by the clock, at a stop and at the end")
    keep: Count = key(2, "How many checkpoints to keep")
    final: bool = key(True, "Save a checkpoint at the end and at `train.stop_after`, so that the run can go on")
    models: str = key(
        "last",
        "Which evaluations keep their model; `none` writes no `model/` at all",
        choices=("last", "best", "all", "none"),
    )
    best_by: Name | None = key(
        None,
        "The metric that picks the best model, such as `mean.Pass@1`; null is Pass@1, or NLL in SFT",
        unread=[KEEPS_LAST, NO_MODEL],
    )
    minutes: NonNegative | None = key(
        None, "The most minutes of training that a crash may cost; null is 10, and 0 never saves by the clock"
    )
    rollouts_gb: NonNegative = key(
        1.0,
        "The most gigabytes that `rollouts/` may take, beyond which whole steps are thinned out; 0 writes none",
        unread=[only("train")],
    )


NO_WANDB = when(lambda config: config.wandb.mode == "disabled", "wandb.mode is disabled")


@dataclass
class WandbConfig(Section):
    mode: str | None = key(
        None,
        "How to log to wandb; null is `WANDB_MODE`, or else online if you are logged in",
        choices=("online", "offline", "disabled"),
    )
    project: Name | None = key(None, "The wandb project; null is `WANDB_PROJECT`, or else `tether`", unread=[NO_WANDB])
    group: str | None = key(None, "The group of runs; a sweep sets it to its folder's name", unread=[NO_WANDB])


TRACKERS = ("tensorboard", "mlflow", "trackio")
TRACKER_LIST = must_be(f"a list of any of {', '.join(TRACKERS)}", lambda names: set(names) <= set(TRACKERS))
NO_PROJECT = when(lambda config: not {"mlflow", "trackio"} & set(config.track.to), "track.to has no mlflow or trackio")


@dataclass
class TrackConfig(Section):
    to: Annotated[list[str], TRACKER_LIST] = key(
        [], "The trackers to log to beside wandb: any of `tensorboard`, `mlflow` and `trackio`"
    )
    project: Name = key("tether", "MLflow's experiment, and trackio's project", unread=[NO_PROJECT])


HUB_ID = must_be("a Hub id such as me/my-model", re.compile(r"(\w[\w.-]*/)?\w([\w.-]{0,94}\w)?", re.ASCII).fullmatch)
NO_REPO = when(lambda config: not config.hub.repo, "without hub.repo nothing is pushed")


@dataclass
class HubConfig(Section):
    repo: Annotated[str, HUB_ID] | None = key(None, "The repository on the Hub to push the finished model to")
    private: bool = key(True, "Make a new repository private", unread=[NO_REPO])

    def faults(self, config: "Config") -> Iterator[str]:
        if self.repo and config.checkpoint.models == "none":
            yield "hub.repo pushes model/, which checkpoint.models=none does not write; set it to last"
        if self.repo and config.command not in ("train", "sft"):
            yield f"command={config.command} makes no model to push; set hub.repo=null"
