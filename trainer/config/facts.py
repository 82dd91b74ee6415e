"""How a key is declared. Its annotation gives its type and range, and `key` gives all its other facts."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from trainer.config.root import Config


class Where(Flag):
    """The places where a difference in a key may be allowed."""

    RESUME = auto()  # A run goes on from its folder although the key has changed.
    SEEDS = auto()  # A comparison counts runs as seeds of one recipe although the key differs.
    LAUNCH = auto()  # A launch keeps its default name. Changing this for a key would rename users' runs.


RESUME, SEEDS, LAUNCH = Where.RESUME, Where.SEEDS, Where.LAUNCH
INCIDENTAL = RESUME | SEEDS  # The key says how a run is carried out, and not what it learns or measures.
PER_LAUNCH = INCIDENTAL | LAUNCH  # The key is also one that a second launch of the same run may well change.

# Given a config and a dotted key, such a rule says why the key changes nothing, or gives None.
Unread = Callable[["Config", str], str | None]
BY_COMMAND = "not read by command={command}"


@dataclass(frozen=True)
class Key:
    """The facts of a key. Those that are stated for a whole section hold for every key in it."""

    default: Any
    description: str  # The table in docs/config.md shows this.
    choices: Sequence[str] = ()
    unread: Sequence[Unread] = ()  # A user who sets the key is warned with the first reason that these rules give.
    may_differ: Where | None = None
    sticky: bool = False  # A run that has begun keeps its own value, unless the user sets the key.
    input: Literal["file", "folder", "model"] | None = None  # The key names this kind of thing to read.
    type: Any = None  # `table.KEYS` fills this in from the field's annotation.


def key(default: Any, description: str, **facts: Any) -> Any:
    """Declare a field of a section. `facts` are the further fields of `Key`."""
    metadata = {"key": Key(default, description, **facts)}
    if default.__hash__ is None:  # Each config needs its own copy of a list, a dict or a section.
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def section(default: "Section", **facts: Any) -> Any:
    """Declare a section of the config, with the facts that hold for all of its keys."""
    return key(default, "", **facts)


class Section:
    def faults(self, config: "Config") -> Iterator[str]:
        """Yield a message for each broken rule across keys. Only the first is read, so a rule may rely on those above.

        Each key has passed its own checks by now, and the defaults that follow other keys are settled.
        """
        yield from ()


def when(holds: Callable[["Config"], object], reason: str) -> Unread:
    """Make the rule that a key is unread, for this reason, in any config of which `holds` is true."""
    return lambda config, _: reason.format(command=config.command) if holds(config) else None


def only(*commands: str) -> Unread:
    """Make the rule that no other command reads a key. A preflight and a contest read what their runs would."""
    return when(lambda config: config.command not in commands, BY_COMMAND)
