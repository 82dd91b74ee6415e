"""What a run prints as it goes."""

import logging
import sys
import textwrap
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tqdm.contrib.logging import logging_redirect_tqdm

from evaluation.pages.samples import transcript_text
from trainer.collect.rollout import Collector, Rollout
from trainer.methods.protocol import needs_group
from trainer.runs.folder import RunFolder
from trainer.runs.tracking import Tracker
from trainer.types import Group

log = logging.getLogger(__name__)

SHOWN = (
    *("reward", "correct", "teacher_kl", "loss", "grad_norm", "entropy"),
    *("completion_length", "truncated", "kl", "time/step"),
)
SHOWN_UNLESS_ZERO = ("env/turns", "env/malformed", "env/errors", "env/timeouts", "env/failed", "grader_timeouts")
EARLY_STEPS = 3  # These first steps are watched for signs that the run cannot learn.
CONSTANT_STEPS = 3  # A reward function that gives one value for this many steps gets a warning.
SAMPLES_EVERY = 10  # Two completions are shown once in this many steps.


def logging_above_bars() -> AbstractContextManager[None]:
    return logging_redirect_tqdm() if sys.stderr.isatty() else nullcontext()


def step_line(row: dict[str, Any], steps: int) -> str:
    metrics = "  ".join(f"{name} {row[name]:.3g}" for name in SHOWN if row.get(name) is not None)
    metrics += "".join(f"  {name} {row[name]:.3g}" for name in SHOWN_UNLESS_ZERO if row.get(name))
    return f"step {row['step']}/{steps}  {metrics}"


class Monitor:
    """Shows a few of a run's completions, and says once why a run is unlikely to learn."""

    def __init__(self, collector: Collector, folder: RunFolder, trackers: Sequence[Tracker]) -> None:
        self.collector, self.folder, self.trackers = collector, folder, trackers
        self.steps_seen = 0
        self.streaks: dict[str, tuple[float | None, int]] = {}  # A function has given this value for so many steps.
        self.said: set[str] = set()

    def observe(self, row: dict[str, Any], rollout: Rollout) -> None:
        if not self.collector.ranks.main:
            return
        self.steps_seen += 1
        self.folder.log_extra(rollout.step, rollout.drawn)
        if self.steps_seen <= EARLY_STEPS:
            self._check_signal(row)
        if not self.collector.config.ignores_rewards:
            self._check_reward_functions(rollout)
        if rollout.step == 1 or rollout.step % SAMPLES_EVERY == 0:
            samples = _best_and_worst(rollout.groups)
            _show(samples)
            for tracker in self.trackers:
                tracker.samples(rollout.step, samples)

    def _check_signal(self, row: dict[str, Any]) -> None:
        if row["constant_groups"] == 1 and "teacher_kl" not in row and needs_group(self.collector.method):
            self._say(
                "Every group has equal rewards, so this step teaches nothing. If that lasts, try easier data, "
                "a larger rollout.group_size, reward.answer=last_number or a format reward"
            )
        if row.get("env/out_of_turns", 0) > 0.5:
            self._say("Most episodes run out of turns; consider a larger rollout.max_turns")
        elif row["truncated"] > 0.5:
            self._say("Most completions are cut off before they end; consider a larger rollout.max_new_tokens")

    def _check_reward_functions(self, rollout: Rollout) -> None:
        rewarder, before, self.streaks = self.collector.rewarder, self.streaks, {}
        for name in rewarder.mix.names:
            values = {value for group in rollout.drawn for value in group.reward_parts[name] if value is not None}
            if len(values) > 1:
                continue
            value = values.pop() if values else None
            earlier, steps = before.get(name, (value, 0))
            self.streaks[name] = value, steps + 1 if value == earlier else 1
            if self.streaks[name][1] == CONSTANT_STEPS:
                # The grader reads the text in its own way, so nothing is withheld from `correctness`.
                missing = name != "correctness" and rewarder.withheld(rollout.groups, self.collector.groups.reader)
                hint = f". It is not shown {' or '.join(missing)}" if missing else ""
                fact = f"has been constant at {value} for {CONSTANT_STEPS} steps"
                self._say(f"Reward function {name} {fact}, so it teaches nothing{hint}", topic=name)

    def _say(self, message: str, topic: str = "") -> None:
        if (topic or message) not in self.said:
            self.said.add(topic or message)
            log.warning("%s", message)


def _best_and_worst(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """Describe the best and the worst completion of one group, whose rewards differ if any group's do."""
    group = min(groups, key=lambda group: group.constant)
    ranked = sorted(group.scored, key=lambda index: -group.rewards[index]) or [0]
    return [
        {
            "problem": group.problem.text,
            "gold": group.problem.gold,
            "completion": _text(group, index),
            "answer": group.verdicts[index].answer,
            "correct": group.verdicts[index].correct if group.problem.verifier else None,
            "reward": group.rewards[index],
            **group.extra_of(index),
        }
        for index in (ranked[0], ranked[-1])
    ]


def _text(group: Group, index: int) -> str:
    episode = group.completions[index].episode
    return transcript_text(episode.messages) if episode else group.texts[index]


def _show(rows: Sequence[dict[str, Any]]) -> None:
    # With %r, control characters from a model reach the terminal as text.
    log.info("  problem %r, gold %r", textwrap.shorten(rows[0]["problem"], 160), rows[0]["gold"])
    for row in rows:
        text = row["completion"]
        log.info("  reward %.3g: %r", row["reward"], text if len(text) <= 240 else f"{text[:120]} … {text[-120:]}")
