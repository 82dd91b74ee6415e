"""What the loop needs from a sampler. Any engine that offers these three calls can serve as one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Protocol

from trainer.kernels.protocol import DrawSettings
from trainer.sampler.stops import StopStrings
from trainer.types import Completion


@dataclass(frozen=True, slots=True)
class Request:
    """Asks for one completion, or for the next turn of an episode."""

    prompt: tuple[int, ...]
    seed: int  # The seed alone fixes the random numbers of the draws, whatever else is in the batch.
    max_new_tokens: int  # This limit includes the ids in `start`.
    start: tuple[int, ...] = ()  # These ids were drawn or given earlier. The completion holds only the new ones.
    begun: int = 0  # This many ids at the end of `start` belong to the turn that goes on, and may begin a stop string.
    pause_at: int | None = None  # The sampler hands the completion back at this length, for a later step to finish.

    @property
    def end(self) -> int:
        """The length, with `start`, beyond which the sampler draws nothing."""
        return min(self.max_new_tokens, self.pause_at or self.max_new_tokens)


@dataclass
class Meter:
    """Counts how full a sampler's decode steps were. Its slots are the most rows that it decoded at once."""

    steps: int = 0
    tokens: int = 0
    slots: int = 0

    def count(self, rows: int, steps: int = 1) -> None:
        self.steps, self.tokens, self.slots = self.steps + steps, self.tokens + rows * steps, max(self.slots, rows)


def idle_share(meters: Sequence[Meter]) -> float | None:
    """Return the share of all the ranks' slots that decoded nothing, until the slowest rank had finished."""
    offered = sum(meter.slots for meter in meters) * max(meter.steps for meter in meters)
    return 1 - sum(meter.tokens for meter in meters) / offered if offered else None


@dataclass(frozen=True)
class Sampling(DrawSettings):
    """The settings of one call to `generate`: how tokens are drawn, and when a completion or the call ends."""

    stop_ids: tuple[int, ...] = ()
    _: KW_ONLY
    ends: Callable[[list[int]], bool] | None = None  # It says whether the last of these ids completes a stop string.
    interrupted: Callable[[], bool] = lambda: False  # When it returns true, `generate` returns early.
    # The sampler calls `more` between steps to get the next turns of episodes, each under its original index. The
    # argument says that the sampler is idle, in which case `more` waits. An idle sampler that gets nothing returns.
    more: Callable[[bool], list[tuple[int, Request]]] | None = None
    meter: Meter = field(default_factory=Meter, compare=False)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """The strings that `ends` looks for, for an engine that finds them itself. It is empty for any other test."""
        return self.ends.strings if isinstance(self.ends, StopStrings) else ()


class Sampler(Protocol):
    def refresh(self) -> None:
        """Load the policy's current weights. Every rank must call this."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Completion]]:
        """Yield (index of the request, completion) as each ends. Requests that share a prompt should be neighbours."""

    def release(self) -> None:
        """Free as much memory as possible until the next `refresh`."""
