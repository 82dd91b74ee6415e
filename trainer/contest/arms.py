"""Read the entries of `contest.methods` into arms. Hydra's own parser reads each override."""

import re
from dataclasses import dataclass

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from rewards.errors import UserError
from trainer.config import CHOICES, Config
from trainer.contest.tuning import LR, Grid, Setting, is_numeric, plan_rounds, settings
from trainer.runs.defaults import default_rate, follows_default

AROUND = (0.1, 0.3, 1, 3, 10)  # If `contest.lrs` is null, the rates are these multiples of `optim.lr`.


@dataclass(frozen=True)
class Arm:
    """One method at one number of updates, with the grid of settings that it is tuned over."""

    method: str  # This is the arm's whole entry in `contest.methods`.
    updates: int | None  # The arm makes this many updates a rollout. None leaves `train.*` as it is.
    overrides: list[str]  # All the arm's runs get these.
    grid: Grid
    rounds: list[int]  # The rounds of tuning end at these steps.
    widen: dict[str, int]  # Tuning may try this many values of each key beyond the grid.
    short: str  # This is `method` without its grid, unless only the grid tells it from another entry.
    same_as: "Arm | None" = None  # This earlier arm makes the very same updates, so its runs serve both.

    @property
    def name(self) -> str:
        """The name that identifies the arm in the contest's folder."""
        return f"{self.method}, {self.updates} update{'s' * (self.updates > 1)}" if self.updates else self.method

    @property
    def label(self) -> str:
        """The name that the results show."""
        return self.short + self.name.removeprefix(self.method)

    @property
    def trained(self) -> "Arm":
        """The arm whose runs stand for this one."""
        return self.same_as or self

    @property
    def extra(self) -> int:
        """The most trials that widening can add."""
        return sum(self.widen.values())

    def shared_keys(self, other: "Arm") -> list[str]:
        """List the keys that two rivals tune over the same values. Rivals make the same number of updates."""
        if other.trained is self.trained or other.updates != self.updates:
            return []
        return [key for key, values in self.grid.items() if len(values) > 1 and other.grid.get(key) == values]

    def with_setting(self, setting: Setting) -> list[str]:
        return [*self.overrides, *(f"{key}={value}" for key, value in setting.items())]


def read_arms(config: Config, steps: int, allowance: int) -> list[Arm]:
    """Read entries such as "quatro kl.beta=0.1 method.delta=0.1,0.01". Each may tune for `allowance` steps a seed."""
    contest, arms = config.contest, []
    entries = [_words(entry) for entry in contest.methods]
    shorts = [" ".join(word for word, values in words if len(values) == 1) for words in entries]
    counts: list[int | None] = [*contest.updates] if contest.updates else [None]
    for words, short in zip(entries, shorts, strict=True):
        entry, (method, _) = " ".join(word for word, _ in words), words[0]
        fixed, grid = _grid(config, entry, words[1:])
        keys = [key for key, values in grid.items() if len(values) > 1 and is_numeric(values)]
        widen = {key: contest.widen for key in keys if key == LR or contest.adaptive}
        count = len(settings(grid))
        if (rounds := plan_rounds(count, steps, allowance, sum(widen.values()))) is None:
            raise UserError(
                f"contest.budget={contest.budget:g} allows {allowance} steps a tuning seed, too few for the {count} "
                f"settings of {entry!r}; raise it or train.steps, or shorten the grid"
            )
        label = short if shorts.count(short) == 1 else entry
        for updates in counts:
            overrides = [f"method={method}", *_updates(config, updates), *fixed]
            arms.append(Arm(entry, updates, overrides, grid, rounds, widen, label))
    return arms


def _words(entry: str) -> list[tuple[str, list[str]]]:
    """Split an entry into its method and its overrides, each with its values. A value may hold spaces."""
    unreadable = UserError(f"contest.methods: cannot read {entry!r}; write a method, then key=value or key=a,b,c")
    method, *pieces = re.split(r"(?<=\s)(?=[+~]*[\w./@\[\]-]+=)", entry.strip())
    if not re.fullmatch(r"[\w./-]+", method.strip()):
        raise unreadable
    parser, words, text = OverridesParser.create(), [(method.strip(), [method])], ""
    for piece in pieces:
        text += piece
        try:
            (item,) = parser.parse_overrides([text.strip()])
            values = _values(item)
        except HydraException:  # What looked like the next key may be inside quotes.
            continue
        # Hydra takes "a b" as one value, but in an entry the second word is more likely a key that lacks its value.
        if not values or not all(re.fullmatch(r"""[\[{'"].*|\$\{.*|\S+""", value, re.DOTALL) for value in values):
            raise unreadable
        words, text = [*words, (text.strip(), values)], ""
    if text:
        raise unreadable
    return words


def _values(item: Override) -> list[str]:
    """Give an override's values as text. Plain values keep the user's spelling, which names their folders."""
    text = str(item.input_line).partition("=")[2].strip()
    if not item.is_sweep_override():
        return [text]
    if re.search(r"""[\[{('"\\]""", text):
        return list(item.sweep_string_iterator())
    return [value.strip() for value in text.split(",")]


def _grid(config: Config, entry: str, words: list[tuple[str, list[str]]]) -> tuple[list[str], Grid]:
    """Divide an entry's overrides into those with one value, and the grid."""
    contest, fixed, grid = config.contest, [], {LR: list[str]()}
    for word, values in words:
        key = word.partition("=")[0]
        if contest.updates and key in ("train.minibatches", "train.epochs"):
            raise UserError(f"contest.methods: {entry!r} sets {key}, as contest.updates does; leave one out")
        if len(values) > 1 or key == LR:
            grid[key] = [*values]
        else:
            fixed.append(f"{key}={values[0]}")
    rates = grid[LR] or [str(rate) for rate in contest.lrs or [_centre(config, fixed) * factor for factor in AROUND]]
    if not is_numeric(rates) or min(map(float, rates)) <= 0:
        raise UserError(f"contest.methods: the learning rates of {entry!r} must be numbers above 0")
    grid[LR] = [f"{float(rate):.6g}" for rate in rates]
    for key, values in grid.items():
        if len(set(values)) < len(values):
            raise UserError(f"contest: the grid of {entry!r} has a value of {key} twice; list each once")
        if is_numeric(values):
            values.sort(key=float)
    return fixed, grid


def _centre(config: Config, words: list[str]) -> float:
    """Give an arm's middle rate: `optim.lr` if the user set it, and else the default of its optimiser and adapter."""
    if not follows_default(config, LR):
        return config.optim.lr
    names = {"optim": config.optim.name, "adapter": config.adapter.name}
    for key, _, value in (word.lstrip("+").partition("=") for word in words):
        if (group := key.removesuffix(".name")) in names and value in CHOICES[f"{group}.name"]:
            names[group] = value
    return default_rate(**names, command="train")


def _updates(config: Config, updates: int | None) -> list[str]:
    """Reach the number of updates with as many minibatches as possible, which cost nothing more, and then by epochs."""
    if updates is None:
        return []
    usual = config.rollout.prompts
    prompts = min((stage.prompts or usual for stage in config.curriculum.stages), default=usual)
    minibatches = max(count for count in range(1, min(updates, prompts) + 1) if updates % count == 0)
    return [f"train.minibatches={minibatches}", f"train.epochs={updates // minibatches}"]
