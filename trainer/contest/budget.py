"""Count what a contest has spent, in steps, hours and dollars, and say whether its next runs still fit."""

import time
from typing import Any

from trainer.config import ContestConfig


def most_seconds(contest: ContestConfig) -> float | None:
    """Give the tighter of the limits in hours and in dollars, if there is one."""
    hours = [contest.max_hours, contest.max_dollars and contest.max_dollars / (contest.hourly_price or 1)]
    return min((3600 * one for one in hours if one), default=None)


class Budget:
    """The time is that on the clock while the contest runs, over all the times that it was started."""

    def __init__(self, contest: ContestConfig, stored: dict[str, Any], steps: int) -> None:
        """`stored` is the last count, and `steps` is what the folder holds now."""
        self.contest, self.steps, self._since = contest, steps, time.monotonic()
        # The time of the runs that ended after the last count was lost in a kill, so they count at the same pace.
        self.seconds = stored.get("seconds", 0.0) * max(steps / (stored.get("steps") or steps or 1), 1)

    def count(self, steps: int) -> dict[str, Any]:
        now, price = time.monotonic(), self.contest.hourly_price
        self.steps, self.seconds, self._since = steps, self.seconds + now - self._since, now
        return {"steps": steps, "seconds": self.seconds, "dollars": price and price * self.seconds / 3600}

    def seconds_for(self, steps: int) -> float:
        return steps * self.seconds / self.steps if self.steps else 0.0

    def allows(self, steps: int) -> bool:
        most_steps, seconds = self.contest.max_steps, most_seconds(self.contest)
        if most_steps and self.steps + steps > most_steps:
            return False
        return not seconds or self.seconds + self.seconds_for(steps) <= seconds
