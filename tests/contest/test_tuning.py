"""Successive halving on scores that are known, and the design that a config gives."""

import itertools
import math
from dataclasses import replace

import pytest

from rewards.errors import UserError
from trainer.config import Config, ContestConfig, TrainConfig, check_config
from trainer.contest.budget import Budget
from trainer.contest.design import plan_contest
from trainer.contest.schedule import Schedule
from trainer.contest.tuning import DIVERGED, LR, Trial, Tuning, plan_rounds, tune

RATES = ["1e-06", "1e-05", "0.0001", "0.001", "0.01"]


def peak_at(rate):
    return lambda setting, steps: -abs(math.log(float(setting[LR]) / rate))


def design(**keys):
    config = Config(command="contest", train=TrainConfig(steps=40), contest=replace(ContestConfig(), **keys))
    check_config(config)
    return plan_contest(config)


def test_poor_settings_are_dropped_early():
    tuning = tune({LR: RATES}, [10, 20, 40], {LR: 1}, peak_at(2e-5))
    reached = {trial.setting[LR]: trial.steps for trial in tuning.trials}
    assert reached == {"1e-06": 20, "1e-05": 40, "0.0001": 40, "0.001": 10, "0.01": 10}
    assert tuning.best.setting == {LR: "1e-05"} and not tuning.flags and tuning.steps == 120


@pytest.mark.parametrize(
    ("peak", "widen", "best", "flagged"),
    [(0.01, 1, 0.01, False), (0.1, 1, 0.1, True), (0.1, 2, 0.1, False), (1e-9, 2, 1e-8, True), (0.1, 0, 0.01, True)],
)
def test_a_best_rate_at_an_edge_widens_the_grid_or_is_flagged(peak, widen, best, flagged):
    tuning = tune({LR: RATES}, [10, 20], {LR: widen}, peak_at(peak))
    assert float(tuning.best.setting[LR]) == best and any("edge" in flag for flag in tuning.flags) == flagged


def test_ties_divergence_and_other_keys_are_flagged():
    tied = tune({LR: RATES}, [1, 2], {LR: 1}, lambda *_: 0.0)
    assert tied.best.setting[LR] == "0.0001" and "nothing to go on" in tied.flags[0]
    assert "diverged" in tune({LR: RATES}, [1], {}, lambda *_: DIVERGED).flags[0]
    grid = {LR: RATES[:1], "method.delta": ["1", "2", "3"]}
    assert "method.delta, 3, is at the edge" in tune(grid, [1], {}, lambda one, _: float(one["method.delta"])).flags[0]


def test_a_lucky_trial_is_outweighed_by_the_curve():
    def score(setting, steps):
        """The truth peaks at the middle rate. The rate above it is lucky in the last round."""
        away = RATES.index(setting[LR]) - 2
        return 50 - 4 * away**2 + 5 * (away == 1 and steps == 40) + 0.1 * away

    chosen = [tune({LR: RATES}, [10, 20, 40], {}, score, fit).best.setting[LR] for fit in (False, True)]
    assert chosen == ["0.001", "0.0001"]


def test_the_curve_follows_a_cliff_and_never_chooses_a_rate_that_diverged():
    for scores in ([36, 37, 40, 55, 0], [36, 37, 40, 55, DIVERGED], [10, 40, DIVERGED, 41, 10]):
        tuning = tune({LR: RATES}, [1], {}, lambda one, _, scores=scores: scores[RATES.index(one[LR])])
        assert tuning.best.setting[LR] == "0.001"


@pytest.mark.parametrize(
    ("values", "toward", "best"),
    [
        (["0.001", "0.05"], 9, "0.5"),
        (["0.01", "0.03"], -1, "0.0033"),
        (["0", "0.04"], 9, "0.08"),
        (["0", "0.04"], -1, "0"),
        (["2", "4"], 9, "8"),
        (["1", "4"], -1, "1"),  # Zero is not allowed.
        (["0.5", "0.9"], 9, "0.9"),  # Nor is 1.6.
    ],
)
def test_every_numeric_key_is_widened_as_far_as_it_is_allowed(values, toward, best):
    def score(setting, steps):
        return peak_at(0.1)(setting, steps) - abs(float(setting["key"]) - toward)

    def allowed(setting):
        return setting["key"] not in ("0", "1.6") or setting["key"] in values

    tuning = tune({LR: RATES, "key": values}, [1], {LR: 1, "key": 1}, score, allowed=allowed)
    assert tuning.best.setting == {LR: "0.1", "key": best}


def test_hydra_reads_an_arms_overrides():
    entry = 'grpo optim.betas=[0.9, 0.99] reward.weights=[1, 2],[3,4] prompt.system="a b=c, d" kl.beta=choice(0.1, 0)'
    arm = design(methods=[entry + " method.clip_low=1e-1, 2e-1"], lrs=[1e-6], budget=20).arms[0]
    assert arm.overrides == ["method=grpo", "optim.betas=[0.9, 0.99]", 'prompt.system="a b=c, d"']
    grid = {"reward.weights": ["[1,2]", "[3,4]"], "kl.beta": ["0", "0.1"], "method.clip_low": ["1e-1", "2e-1"]}
    assert arm.grid == {LR: ["1e-06"], **grid} and arm.widen == {"kl.beta": 1, "method.clip_low": 1}


def test_a_budget_plans_the_seeds_unless_they_are_given():
    steps = design().tuning_steps + 5 * 40 * 12  # Four arms and the control can have twelve seeds.
    plans = design(), design(max_steps=steps), design(max_hours=3), design(max_hours=3, seeds=7), design(adaptive=False)
    found = [(one.looks.first, one.looks.planned, len(one.seeds)) for one in plans]
    assert found == [(3, 5, 5), (3, 12, 100), (3, 10, 100), (3, 7, 7), (5, 5, 5)]


def test_hours_and_dollars_limit_the_next_runs_and_a_kill_loses_no_time():
    # 100 steps took an hour, and 100 more ended before a kill.
    stored = {"steps": 100, "seconds": 3600}
    for keys in ({"max_hours": 3}, {"max_dollars": 15, "hourly_price": 5, "max_hours": 9}, {"max_steps": 300}):
        budget = Budget(ContestConfig(**keys), stored, 200)
        assert budget.allows(100) and not budget.allows(101)
    assert Budget(ContestConfig(hourly_price=5), stored, 200).count(200)["dollars"] == pytest.approx(10, abs=0.1)


def test_no_grid_overspends_its_allowance():
    for count, steps, budget, widen in itertools.product((2, 3, 5, 12), (1, 7, 40), (1, 2.5, 4, 20), (0, 2)):
        allowance, grid = int(budget * steps), {LR: [f"{2.0**n:g}" for n in range(count)]}
        if rounds := plan_rounds(count, steps, allowance, widen):
            assert tune(grid, rounds, {LR: widen}, peak_at(1e9)).steps <= allowance  # it widens as far as it may
            assert rounds == sorted(set(rounds)) and rounds[-1] <= steps
            assert budget < count + widen or rounds == [steps]
        else:
            assert budget < count + widen


def test_rivals_with_one_grid_share_the_high_rate_and_meet_at_each_others():
    planned = design(methods=["quatro method.delta=1,2", "gspo", "dppo optim.lr=1,2"], updates=[1, 8], stress=10)
    schedule = Schedule(Config(), planned, None, [arm.name for arm in planned.arms], None)
    for arm, rate in zip(planned.arms, ["1e-06", "1e-07", "3e-06", "1e-07", "1", "2"], strict=True):
        setting = {key: values[0] for key, values in arm.grid.items()} | {LR: rate}
        schedule.tunings[arm.name] = Tuning(best=Trial(setting, 1, 0.0))
    high = [one.setting[LR] for one in schedule._finalists() if one.is_stressed]
    assert high == ["3e-05", "1e-06", "3e-05", "1e-06", "10", "20"]
    assert [(rival, one.setting) for rival, one in schedule._rematches()] == [
        ("gspo, 1 update", {LR: "3e-06", "method.delta": "1"}),
        ("quatro, 1 update", {LR: "1e-06"}),
    ]
    assert planned.rematches == 2


def test_arms_grids_and_seeds():
    planned = design(methods=["quatro  method.delta=0.1,0.01 kl.beta=0.1", "gspo optim.lr=2e-6"], updates=[1, 8, 384])
    one, eight, many, fixed = planned.arms[:4]
    assert one.grid == {LR: ["1e-07", "3e-07", "1e-06", "3e-06", "1e-05"], "method.delta": ["0.01", "0.1"]}
    assert eight.overrides == ["method=quatro", "train.minibatches=8", "train.epochs=1", "kl.beta=0.1"]
    assert many.overrides[1:3] == ["train.minibatches=128", "train.epochs=3"]
    assert (fixed.grid, fixed.rounds, fixed.name) == ({LR: ["2e-06"]}, [], "gspo optim.lr=2e-6, 1 update")
    assert planned.seeds == [0, 1, 2, 3, 4] and not {*planned.seeds} & {*planned.tuning_seeds}
    assert planned.tuning_steps <= 3 * planned.allowance and planned.runs_a_seed == 7


def test_results_name_an_arm_without_its_grid_unless_two_would_then_be_alike():
    entries = ["quatro method.delta=1,2 kl.beta=0.1", "gspo optim.lr=1,2", "gspo", "grpo reward.weights=[1,2]"]
    labels = [arm.label for arm in design(methods=entries, updates=[2]).arms]
    assert labels == [f"{name}, 2 updates" for name in ("quatro kl.beta=0.1", *entries[1:])]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"methods": ["grpo", "grpo"]}, "grpo twice"),
        ({"methods": ["grpo clip_low"]}, "cannot read"),
        ({"methods": ["method=grpo"]}, "cannot read"),
        ({"methods": ["grpo kl.beta=interval(0,3)"]}, "cannot read"),
        ({"methods": ["grpo kl.beta=range(1,1)"]}, "cannot read"),
        ({"methods": ["grpo optim.lr=fast"]}, "numbers above 0"),
        ({"methods": ["grpo train.epochs=2"], "updates": [2]}, "as contest.updates does"),
        ({"methods": ["grpo"], "control": False}, "two arms"),
        ({"methods": [" "]}, "contest.methods must be"),
        ({"lrs": [1e-5, 1e-5]}, "twice"),
        ({"lrs": []}, "contest.lrs must be"),
        ({"seeds": 1}, "contest.seeds must be"),
        ({"seeds": [3, 3]}, "contest.seeds must be"),
        ({"challenger": "ppo"}, "none of the methods; choose from 'quatro', 'gspo'"),
        ({"max_dollars": 50}, "needs contest.hourly_price"),
        ({"methods": ["grpo optim.betas=[0.9, 0.99"]}, "cannot read"),
        ({"methods": ["grpo kl.beta=0.1 clip_low"]}, "cannot read"),
        ({"seeds": [1, 1_000_000]}, "which tuning uses"),
        ({"budget": 0.1}, "too few for the 5 settings"),
        ({"metric": "Pass@3"}, "not measured"),
    ],
)
def test_a_bad_design_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        design(**keys)
