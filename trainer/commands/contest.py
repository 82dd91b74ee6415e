"""A fair comparison: store the design → tune each arm on validation → train the best on fresh seeds → judge."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from evaluation.files.keys import flatten, matches_any
from evaluation.files.runs import VERDICTS_FILE
from evaluation.metrics.names import REWARD, duration
from evaluation.pages.contest import announce, write_contest
from evaluation.stats.looks import Looks
from rewards.errors import UserError
from rewards.user_code.blame import blame
from trainer.config import Config
from trainer.contest.arms import Arm
from trainer.contest.design import Design, describe_cost, fit_to_budget, plan_contest
from trainer.contest.folder import ContestFolder, design_keys
from trainer.contest.schedule import Runs, Schedule
from trainer.contest.tuning import LR, Setting, settings
from trainer.methods.build import build_method
from trainer.runs.defaults import follows_default

log = logging.getLogger(__name__)

RUNS_A_SLOT = 6  # After this many runs for each slot, the page is rewritten and checkpoints are removed.
# Every arm shares these keys: the start, the data, the length of a run, and how a run is scored.
SHARED = (
    *("seed", "contest.*", "model.name", "model.revision", "model.stop_tokens", "data.*", "curriculum.*", "prompt.*"),
    *("eval.*", "train.steps", "train.holdout", "reward.answer", "reward.verifier", "reward.shuffle", "rollout.stop"),
    *("model.chat_template", "rollout.tools", "rollout.env", "rollout.max_turns", "rollout.max_new_tokens"),
    "train.keep_shared",
)
# While every ratio is 1, these methods have the same gradient at the same `average`.
ALIKE_ON_POLICY = [f"trainer.methods.{name}" for name in ("GRPO", "GSPO", "DAPO", "CISPO")]
# These keys say how a run is carried out, which the contest decides for all its runs.
CONDUCT = (
    *("command", "output_dir", "checkpoint.*", "sweep.*", "hub.*", "hydra*"),
    *("train.baseline", "train.deadline", "train.max_seconds", "train.stop_after"),
)


class Launcher(Protocol):
    """What a contest needs from the command line in order to start its runs."""

    @property
    def slots(self) -> int | None:
        """The number of runs that go at once, or None if a scheduler decides."""

    def config(self, overrides: list[str]) -> Config:
        """Compose and check the config of the contest's own command line, with these overrides after it."""

    def launch(self, runs: Runs) -> tuple[list[str], bool]:
        """Carry out the runs. Return those that may have failed, and whether a signal or the deadline came."""


def run(config: Config, launcher: Launcher | None = None) -> None:
    if launcher is None:
        raise UserError("command=contest starts a process for each run; start it from the command line")
    design, recipes, rewarded = check_arms(config, plan_contest(config), launcher)
    if (most := config.contest.max_steps) and most < design.least_steps:
        raise UserError(
            f"contest.max_steps={most} is less than the {design.least_steps} steps of tuning and the first "
            f"{design.looks.first} seeds; raise it, or lower contest.budget or contest.min_seeds"
        )
    if config.contest.dry_run:
        print("\n".join(describe_cost(design, config)))
        print("Dry run: nothing was started. The same command with command=preflight measures the time.")
        return

    folder = ContestFolder(Path(str(config.output_dir)))
    with folder.held():
        shared = {key: value for key, value in design_keys(config).items() if not key.startswith("method.")}
        if follows_default(config, LR):
            shared[LR] = None  # Each arm's rates lie around its own default.
        folder.register(shared, recipes, design.seeds, design.looks if config.contest.adaptive else None)
        looks = folder.record["looks"]
        folder.record["cost"] = describe_cost(design, config, looks and Looks(**looks))
        print("\n".join(folder.record["cost"]), flush=True)
        schedule = Schedule(config, design, folder, rewarded, partial(_is_allowed, config, launcher))
        schedule.update()
        stopped, size = False, launcher.slots  # Only a few runs start at first, so that a fault shows at once.
        while not stopped and (runs := dict(islice(schedule.wanted.items(), size))):
            (folder.path / VERDICTS_FILE).unlink(missing_ok=True)  # Any verdicts are those of an earlier design.
            write_contest(folder.path)
            failed, stopped = launcher.launch(runs)
            schedule.update()
            left = [run for run, overrides in schedule.wanted.items() if runs.get(run) == overrides]
            if broken := [run for run in left if run in failed]:
                write_contest(folder.path)
                raise UserError(f"the run {broken[0]} failed{folder.last_error(broken[0])}; fix that, and run again")
            stopped, size = stopped or bool(left), launcher.slots and launcher.slots * RUNS_A_SLOT
            if (budget := schedule.budget) and 0 < budget.steps < design.all_steps and schedule.wanted:
                rest = duration(budget.seconds_for(design.all_steps - budget.steps))
                log.info("Contest: %d of at most %d steps; up to %s to go", budget.steps, design.all_steps, rest)

        page, finished = write_contest(folder.path)
        if finished:
            folder.remove_checkpoints(folder.names())
            announce(folder.path)
        if folder.record["out_of_budget"]:
            log.info("The next runs do not fit the budget. To go on, raise it and run again; the verdicts stay valid")
        elif not finished:
            log.info("Stopped. To go on, run again with output_dir=%s", folder.path)
        log.info("The page is %s", page)


def check_arms(
    config: Config, design: Design, launcher: Launcher
) -> tuple[Design, dict[str, dict[str, Any]], list[str]]:
    """Check the config of every setting, and mark identical arms in the design.

    Also return each arm's own keys, and the names of the arms that learn from rewards.
    """
    arms, recipes, rewarded, seen = [], {}, [], dict[str, Arm]()
    for arm in design.arms:
        checked = [_check_setting(config, launcher, arm, setting) for setting in settings(arm.grid)]
        try:
            with blame("its method did not load"):
                build_method(checked[0][0])
        except UserError as error:
            raise UserError(f"contest.methods, {arm.name}: {error}") from None
        recipes[arm.name] = {key: value for key, value in checked[-1][1].items() if key not in arm.grid}
        if not any(one.ignores_rewards for one, _ in checked):
            rewarded.append(arm.name)
        first = seen.setdefault(repr([arm.grid, *(_effect(one) for one, _ in checked)]), arm)
        arms.append(replace(arm, same_as=first) if first is not arm and config.contest.adaptive else arm)
    if design.control and not rewarded:
        raise UserError("no arm learns from rewards, so shuffling them is no control; set contest.control=false")
    return fit_to_budget(replace(design, arms=arms), config.contest), recipes, rewarded


def _check_setting(config: Config, launcher: Launcher, arm: Arm, setting: Setting) -> tuple[Config, dict[str, Any]]:
    """Check that an arm competes fairly at this setting. Return its config, and the keys that are its own."""
    base = design_keys(config)
    by_reward = config.contest.metric == REWARD or any(k.endswith("verifier") and v == "none" for k, v in base.items())
    common = (*SHARED, *CONDUCT, *["reward.*", "judge.*"] * by_reward)  # Arms scored by reward must share the rewards.
    _refuse_own(arm, [word.partition("=")[0].lstrip("+") for word in arm.with_setting(setting)], common)
    try:
        composed = launcher.config(["command=train", *arm.with_setting(setting)])
    except UserError as error:
        raise UserError(f"contest.methods, {arm.name}: {error}") from None
    keys = design_keys(composed)
    own = {key: value for key, value in keys.items() if key.startswith("method.") or value != base.get(key)}
    _refuse_own(arm, own, common)
    _refuse_own_scoring(arm, base, keys)
    if (ours := _samples(keys)) != (theirs := _samples(base)):
        raise UserError(
            f"contest.methods, {arm.name}: it samples {ours:,} completions a step and the contest {theirs:,}, "
            "so budgets would differ; keep rollout.prompts × rollout.group_size the same"
        )
    return composed, own


def _is_allowed(config: Config, launcher: Launcher, arm: Arm, setting: Setting) -> bool:
    """Say whether tuning may try a setting beyond the grid. A key's range may end there, as that of top-p does at 1."""
    try:
        with blame("its method did not load"):
            build_method(_check_setting(config, launcher, arm, setting)[0])
    except UserError:
        return False
    return True


def _effect(config: Config) -> list[tuple[str, Any]]:
    """List the keys that decide a run's updates. With one update on fresh samples, no clip or cap ever acts."""
    keys = flatten(asdict(config))
    prompts = [config.rollout.prompts, *(stage.prompts or 1 for stage in config.curriculum.stages)]
    # If train.minibatches is null, a rollout is one minibatch only where every step has a single prompt.
    is_whole = (config.train.minibatches or max(prompts)) == 1
    is_on_policy = is_whole and config.train.epochs == 1 and not config.rollout.max_lag
    if is_on_policy and keys["method._target_"] in ALIKE_ON_POLICY:
        keys = {key: value for key, value in keys.items() if not key.startswith("method.") or key == "method.average"}
    return sorted((key, value) for key, value in keys.items() if not matches_any(key, ("output_dir", "wandb.*")))


def _refuse_own(arm: Arm, keys: Iterable[str], common: tuple[str, ...]) -> None:
    if shared := [key for key in keys if matches_any(key, common)]:
        raise UserError(f"contest.methods, {arm.name}: all arms must share {shared[0]}; set it for them all")


def _refuse_own_scoring(arm: Arm, base: dict[str, Any], keys: dict[str, Any]) -> None:
    """An arm may train with its own environment arguments, but all arms must be scored with the same ones."""
    for key in sorted(key for key in {*base, *keys} if key.startswith("rollout.env_args.")):
        fixed = f"eval.env_args.{key.split('.')[2]}"
        if base.get(key) != keys.get(key) and not any(f"{name}.".startswith(f"{fixed}.") for name in base):
            raise UserError(f"contest.methods, {arm.name}: its own {key} would change how it is scored; set {fixed}")


def _samples(keys: dict[str, Any]) -> int:
    return keys["rollout.prompts"] * keys["rollout.group_size"]
