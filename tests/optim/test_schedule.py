import itertools
import math

import pytest

from rewards.errors import UserError
from trainer.config import OptimConfig
from trainer.optim import learning_rate


def rates(schedule, warmup, stages):
    """Every update's rate, for stages of (steps, updates a step)."""
    config = OptimConfig(lr=1.0, schedule=schedule, warmup=warmup)
    steps = [updates for count, updates in stages for _ in range(count)]
    return [
        learning_rate(config, step, update, updates, len(steps), stages[0][0])
        for step, updates in enumerate(steps, 1)
        for update in range(updates)
    ]


def test_shapes():
    assert rates("constant", 0, [(2, 2)]) == [1] * 4
    assert rates("constant", 2, [(3, 2)]) == [0.25, 0.5, 0.75, 1, 1, 1]
    assert rates("linear", 2, [(6, 1)]) == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates("cosine", 0, [(5, 2)]) == pytest.approx([(1 + math.cos(math.pi * i / 10)) / 2 for i in range(10)])


def test_warm_up_belongs_to_the_first_stage():
    assert rates("constant", 0.5, [(4, 1), (4, 1)]) == [0.5] + [1] * 7
    assert rates("constant", 100, [(2, 1), (4, 1)]) == [0.5] + [1] * 5


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_no_update_has_a_rate_of_zero_or_above_the_peak(schedule):
    for warmup, steps, updates in itertools.product((0, 0.1, 0.99, 1, 2.5, 50), (1, 2, 30), (1, 3)):
        assert all(0 < rate <= 1 for rate in rates(schedule, warmup, [(steps, updates)]))


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_one_curve_spans_stages_with_different_updates(schedule):
    after_warm_up = rates(schedule, 0.1, [(100, 1), (200, 4), (200, 2)])[10:]
    assert after_warm_up[0] == 1
    assert all(0 < a - b <= math.pi / 2 / 490 for a, b in itertools.pairwise(after_warm_up))


def test_an_unknown_schedule_is_refused():
    with pytest.raises(UserError, match="optim.schedule"):
        rates("cos", 0, [(1, 1)])
