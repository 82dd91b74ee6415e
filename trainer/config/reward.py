"""The `reward` section: how completions are graded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from rewards.maths.extract import ANSWER_MODES
from rewards.user_code.loading import NAME_FORMS
from rewards.verifiers import CORRECTNESS, NONE
from trainer.config import ranges
from trainer.config.data import GENERATORS, MATH_500, WORD_PROBLEMS, EvalConfig
from trainer.config.facts import BY_COMMAND, INCIDENTAL, RESUME, Section, key, when
from trainer.config.ranges import Count, Name, Positive, must_be
from trainer.config.reading import NO_ROLLOUTS

if TYPE_CHECKING:
    from trainer.config.root import Config

# A built-in function can be named by its package or by its module.
JUDGE, MODEL, OVERLONG = ((f"rewards.{name}", f"rewards.functions.{name}") for name in ("judge", "model", "overlong"))


def _measures_only_verdicts(config: "Config") -> bool:
    """Tell whether the command trains on no rewards, and every evaluation set is sure to have a verifier."""

    def has_verifier(one: EvalConfig) -> bool:
        if named := one.verifier or (None if one.name in GENERATORS else config.reward.verifier):
            return named != NONE
        has_answers = one.name in GENERATORS or (one.name in (*WORD_PROBLEMS, MATH_500) and not one.path)
        return has_answers or bool(set(CORRECTNESS) & set(config.reward.functions))  # Else its columns will decide.

    sets = config.eval.every_set().values() if config.evaluates else []
    return config.command in ("evaluate", "sft") and all(map(has_verifier, sets))


def _sets_have_verifiers(config: "Config") -> bool:
    """Tell whether every set that the command grades has a verifier of its own."""
    sets = [vars(one) for one in config.eval.every_set().values() if config.evaluates and config.command != "diagnose"]
    if config.command in ("train", "diagnose") or config.prompt.shots:
        for own in [stage.data for stage in config.curriculum.stages] or [{}]:
            sets.append(own if "name" in own else vars(config.data) | own)
    return not config.reward.former_verifiers and all(one.get("verifier") or one["name"] in GENERATORS for one in sets)


NO_REWARDS = when(_measures_only_verdicts, BY_COMMAND)
OWN_VERIFIERS = when(_sets_have_verifiers, "each set has its own verifier; set data.verifier or eval.verifier")
NO_STOP = when(lambda config: not (config.rollout.stop or config.model.stop_tokens), "rollout.stop is empty")
NO_REWARD_WEIGHT = when(lambda config: config.ignores_rewards, "method.reward_weight is 0")
NO_REWARD_MODEL = [
    NO_REWARDS,
    when(lambda config: not config.reward.uses(MODEL), "reward.functions lacks rewards.model"),
]
ORDERED = must_be("[low, high] with low below high", lambda ends: len(ends) == 2 and ends[0] < ends[1])


@dataclass
class RewardConfig(Section):
    answer: str = key("marked", "Where to find the answer in a completion", choices=ANSWER_MODES)
    functions: ranges.Names = key(
        ["rewards.correctness"], "The reward functions, each a dotted path or `file.py:name`", unread=[NO_REWARDS]
    )
    weights: list[float] | None = key(None, "The weight of each function; null gives each 1", unread=[NO_REWARDS])
    args: dict[str, dict[str, Any]] = key(
        {}, "Arguments by function, as in `reward.args.overlong.share=0.25`", unread=[NO_REWARDS]
    )
    model: Name | None = key(
        None,
        "The reward model behind `rewards.model`: a Hub id or a folder",
        unread=NO_REWARD_MODEL,
        input="model",
    )
    revision: Name | None = key(None, "The reward model's branch, tag or commit on the Hub", unread=NO_REWARD_MODEL)
    clamp: Annotated[list[float], ORDERED] | None = key(
        None, "The range `[low, high]` to which the total reward is clamped", unread=[NO_REWARDS]
    )
    workers: Count = key(2, "How many processes grade answers", may_differ=INCIDENTAL)
    timeout: Positive = key(5.0, "The CPU seconds allowed for grading one answer", may_differ=RESUME)
    keep_stop: bool = key(
        False, "Show reward functions the stop string that ended a completion", unread=[NO_REWARDS, NO_STOP]
    )
    keep_opening: bool = key(
        False, "Show reward functions an opening that the prompt wrote, such as `<think>`", unread=[NO_REWARDS]
    )
    verifier: ranges.Verifier | None = key(
        None,
        "What decides correctness in a set with no verifier of its own: your function, `maths` or `none`",
        unread=[OWN_VERIFIERS],
    )
    shuffle: bool = key(
        False, "Shuffle the rewards within each group, as a control", unread=[NO_ROLLOUTS, NO_REWARD_WEIGHT]
    )
    former_verifiers: bool = key(
        False,
        "Choose verifiers and golds as an earlier release did; a run that it began sets this by itself",
        may_differ=INCIDENTAL,
        sticky=True,
    )

    def uses(self, names: Sequence[str]) -> bool:
        return any(name in self.functions for name in names)

    def faults(self, config: "Config") -> Iterator[str]:
        functions, weights = self.functions, self.weights
        if weights is not None and len(weights) != len(functions):
            yield f"reward.weights has {len(weights)} entries for {len(functions)} reward.functions; give one for each"
        for name in functions:
            if "/" in name and ":" not in name and not name.endswith(".py"):
                yield f"reward.functions: if {name} is a reward model, list rewards.model and set reward.model={name}"
            if "." not in name:
                yield f"reward.functions: {name} must be {NAME_FORMS}"
        if self.uses(MODEL) and not self.model:
            yield "reward.functions has rewards.model; set reward.model to a Hub id or a folder"
        share = self.args.get("overlong", {}).get("share", 1)
        if self.uses(OVERLONG) and not (isinstance(share, int | float) and 0 < share <= 1):
            yield f"reward.args.overlong.share must be a share of the limit, above 0 and at most 1, not {share}"
