"""What a run prints as it goes."""

from __future__ import annotations

import logging
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from evaluation.pages.transcripts import transcript_text
from trainer.types import Group

log = logging.getLogger(__name__)
T = TypeVar("T")

SHOWN = (
    *("reward", "correct", "teacher_kl", "loss", "grad_norm", "entropy"),
    *("completion_length", "truncated", "kl", "time/step"),
)
SHOWN_UNLESS_ZERO = ("env/turns", "env/malformed", "env/errors", "env/timeouts", "env/failed", "grader_timeouts")
EARLY_STEPS = 3
CONSTANT_STEPS = 3


def progress_bar(items: Iterable[T], title: str, unit: str, shown: bool, **options: Any) -> Iterable[T]:
    """Only ever on a terminal, which is what `disable=None` asks of tqdm."""
    return tqdm(items, title, unit=unit, disable=None if shown else True, **options)


def logging_above_bars() -> AbstractContextManager[None]:
    return logging_redirect_tqdm() if sys.stderr.isatty() else nullcontext()


def step_line(row: dict[str, Any], steps: int) -> str:
    metrics = "  ".join(f"{name} {row[name]:.3g}" for name in SHOWN if row.get(name) is not None)
    metrics += "".join(f"  {name} {row[name]:.3g}" for name in SHOWN_UNLESS_ZERO if row.get(name))
    return f"step {row['step']}/{steps}  {metrics}"


def sample_rows(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """The best and the worst completion of one group, with signal if any has."""
    group = min(groups, key=lambda group: group.constant)
    ranked = sorted(group.scored, key=lambda index: -group.rewards[index]) or [0]
    return [
        {
            "problem": group.problem.text,
            "gold": group.problem.gold,
            "completion": _shown(group, index),
            "answer": group.verdicts[index].answer,
            "correct": group.verdicts[index].correct if group.problem.verifier else None,
            "reward": group.rewards[index],
            **group.extra_of(index),
        }
        for index in (ranked[0], ranked[-1])
    ]


def _shown(group: Group, index: int) -> str:
    episode = group.completions[index].episode
    return transcript_text(episode.messages) if episode else group.texts[index]


def show_samples(rows: Sequence[dict[str, Any]]) -> None:
    # %r, so that control characters from a model reach the terminal as text.
    log.info("  problem %r, gold %r", textwrap.shorten(rows[0]["problem"], 160), rows[0]["gold"])
    for row in rows:
        text = row["completion"]
        log.info("  reward %.3g: %r", row["reward"], text if len(text) <= 240 else f"{text[:120]} … {text[-120:]}")


class EarlyWarnings:
    """Says once, within the first steps, why a run is unlikely to learn."""

    def __init__(self) -> None:
        self.steps = 0
        self.said: set[str] = set()

    def check(self, row: dict[str, Any]) -> None:
        self.steps += 1
        if self.steps > EARLY_STEPS:
            return
        if row["constant_groups"] == 1 and "teacher_kl" not in row:
            self._say(
                "Every group has equal rewards, so this step teaches nothing. If that lasts, try easier data, "
                "a larger rollout.group_size, reward.answer=last_number or a format reward"
            )
        if row.get("env/out_of_turns", 0) > 0.5:
            self._say("Most episodes run out of turns; consider a larger rollout.max_turns")
        elif row["truncated"] > 0.5:
            self._say("Most completions are cut off before they end; consider a larger rollout.max_new_tokens")

    def _say(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            log.warning(message)


class ConstantRewards:
    """Says once for each reward function that it has given every completion one value for several steps."""

    def __init__(self) -> None:
        self.streaks: dict[str, tuple[float | None, int]] = {}  # the value, and for how many steps
        self.said: set[str] = set()

    def check(self, constant: dict[str, float | None], withheld: Callable[[], list[str]]) -> None:
        before, self.streaks = self.streaks, {}
        for name, value in constant.items():
            earlier, steps = before.get(name, (value, 0))
            steps = steps + 1 if value == earlier else 1
            self.streaks[name] = value, steps
            if steps >= CONSTANT_STEPS and name not in self.said:
                self.said.add(name)
                missing = [] if name == "correctness" else withheld()  # the grader reads the text in its own way
                hint = f". It is not shown {' or '.join(missing)}" if missing else ""
                message = "Reward function %s has been constant at %s for %d steps, so it teaches nothing%s"
                log.warning(message, name, value, steps, hint)
