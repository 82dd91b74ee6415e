"""Turn a cost cap into a time-out."""

import math
import re
import tomllib
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from rewards.errors import UserError
from trainer.config import suggest

SPARE_MINUTES = 1  # A job is billed by the started minute, and for its machine's start too.
LEAST_MINUTES = 5  # Installing, and loading a model, take about this long.


@dataclass(frozen=True)
class Budget:
    hourly: Fraction  # The price in dollars is exact, so that rounding cannot add a minute.
    minutes: int  # This is the job's time-out.

    @property
    def most(self) -> Fraction:
        return self.hourly * (self.minutes + SPARE_MINUTES) / 60


def plan_budget(flavor: str, hourly_prices: dict[str, Fraction], max_cost: Fraction) -> Budget:
    if flavor not in hourly_prices:
        known = ", ".join(hourly_prices)
        raise UserError(f"no price for --flavor {flavor}{suggest(flavor, hourly_prices)} (choose from {known})")
    hourly = hourly_prices[flavor]
    if hourly <= 0:
        raise UserError(f"--flavor {flavor} is listed with no price, so no cap can be set; choose another")
    minutes = math.floor(max_cost * 60 / hourly) - SPARE_MINUTES
    if minutes < LEAST_MINUTES:
        least = math.ceil(Budget(hourly, LEAST_MINUTES).most * 100) / 100
        raise UserError(f"--max-cost {float(max_cost):g} is too little to start on {flavor}; give {least:.2f} or more")
    return Budget(hourly, minutes)


def stored_prices() -> dict[str, Fraction]:
    return tomllib.loads(Path(__file__).with_name("prices.toml").read_text(encoding="utf-8"), parse_float=Fraction)


def gpu_count(flavor: str) -> int:
    several = re.search(r"x(\d+)$", flavor)
    return int(several[1]) if several else int(not flavor.startswith("cpu"))
