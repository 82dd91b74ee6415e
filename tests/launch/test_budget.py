import math
from fractions import Fraction

import pytest
from huggingface_hub import JobHardware
from hypothesis import given, settings
from hypothesis import strategies as st

from launch.budget import gpu_count, plan_budget, stored_prices
from launch.job import deadline
from rewards.errors import UserError


@settings(derandomize=True, database=None)
@given(st.sampled_from(sorted(stored_prices())), st.integers(400, 100_000), st.integers(0, 60))
def test_the_bill_cannot_pass_the_cap_and_little_of_it_is_wasted(flavor, cents, start_up):
    budget, a_minute = plan_budget(flavor, stored_prices(), Fraction(cents, 100)), stored_prices()[flavor] * 100 / 60
    assert math.ceil(Fraction(budget.minutes * 60 + start_up, 60)) * a_minute <= cents
    assert (budget.minutes + 2) * a_minute > cents
    assert 60 <= 1000 + budget.minutes * 60 - deadline(1000, budget.minutes * 60) <= 300


def test_too_small_a_cap_names_one_that_works():
    with pytest.raises(UserError, match="give 0.50 or more"):
        plan_budget("h200", stored_prices(), Fraction("0.49"))
    assert plan_budget("h200", stored_prices(), Fraction("0.50")).minutes == 5


def test_stored_flavors_are_ones_that_the_client_knows():
    assert set(stored_prices()) <= {flavor.value for flavor in JobHardware}
    assert [gpu_count(name) for name in ("cpu-xl", "h200", "l4x1", "l40sx4", "a10g-largex2")] == [0, 1, 1, 4, 2]
