"""What the loop needs from a sampler. Any engine that offers these three calls can serve as one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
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
    start: tuple[int, ...] = ()  # These are an episode's ids so far. The completion holds only the new ones.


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
