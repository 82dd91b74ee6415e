"""What a Python caller hands to a command beside the config."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.data.sources import Records
    from trainer.methods.protocol import Method

OnStep = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Objects:
    """The config holds a name for each of these, so that records, resumes and comparisons need no objects."""

    rewards: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # The keys are names in `reward.functions`.
    method: Method | None = None
    data: Records | None = None
    eval_data: Records | None = None
    on_step: OnStep | None = None
    owns_process: bool = True  # This is false in a notebook or a user's program, which a run must never end.
    verifiers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # The key is `reward.verifier`'s name.
    eval_sets: Mapping[str, Records] = field(default_factory=dict)  # The keys are labels in `eval.sets`.
    world: Mapping[str, Any] = field(default_factory=dict)  # These are the tools and the environment, by their names.
    selector: Any = None


NO_OBJECTS = Objects()  # The command line passes no objects.
