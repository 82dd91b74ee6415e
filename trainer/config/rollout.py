"""The `rollout` section: how completions are sampled in training."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rewards.user_code.loading import NAME_FORMS
from trainer.config import reading
from trainer.config.data import StageConfig
from trainer.config.facts import INCIDENTAL, RESUME, Section, key, only, when
from trainer.config.ranges import Count, Name, Natural, Positive, Share, Texts
from trainer.config.reading import NO_ROLLOUTS, NO_SAMPLING, REPLAYED

if TYPE_CHECKING:
    from trainer.config.root import Config

RL_COMMANDS = ("train", "diagnose", "preflight")


def _set_by_every_stage(config: "Config", name: str) -> str | None:
    own = [getattr(stage, name.removeprefix("rollout.")) for stage in config.curriculum.stages]
    return "every stage of the curriculum sets its own" if own and all(own) else None


NO_DRAWS = [NO_ROLLOUTS, REPLAYED]
NO_SHAPE = [*NO_DRAWS, _set_by_every_stage]
NO_TURNS = [
    NO_SAMPLING,
    when(lambda config: not (config.rollout.tools or config.rollout.env), "there is no rollout.tools or rollout.env"),
]
NO_ENV = [NO_SAMPLING, when(lambda config: not config.rollout.env, "there is no rollout.env")]


@dataclass
class RolloutConfig(Section):
    prompts: Count = key(128, "The prompts in each step, over all ranks", unread=NO_SHAPE)
    group_size: Count = key(8, "The completions that are sampled for each prompt", unread=NO_SHAPE)
    max_new_tokens: Count = key(
        3000, "The longest completion; with its prompt, it must fit the model's positions", unread=NO_SHAPE
    )
    temperature: Positive = key(1.0, "The temperature, both in sampling and in the loss", unread=[NO_ROLLOUTS])
    top_p: Share = key(1.0, "The mass that nucleus sampling keeps; below 1, it biases the gradient", unread=NO_DRAWS)
    top_k: Natural = key(0, "Above 0, sample from this many tokens only, which biases the gradient", unread=NO_DRAWS)
    stop: Texts = key([], "Texts that end a completion", unread=[NO_SAMPLING, REPLAYED])
    resample: Natural = key(
        0, "Dynamic sampling: the most extra rounds to draw, to replace groups of equal rewards", unread=NO_DRAWS
    )
    max_lag: Natural = key(
        0,
        "Begin each step's completions this many steps early, so that no step waits for a whole long one",
        unread=[only("train")],
    )
    mask_truncated: bool = key(
        False, "Give no loss to completions that were cut off; their rewards still count", unread=[NO_ROLLOUTS]
    )
    sampler: str = key(
        "auto",
        "The sampler, in both training and evaluation",
        choices=("auto", "builtin", "vllm"),
        unread=[reading.NOT_IN_SFT, REPLAYED],
        may_differ=INCIDENTAL,  # A resume compares the sampler that really ran.
    )
    tools: Texts = key([], "The functions that the model may call, each a dotted path or `file.py:name`")
    env: Name | None = key(None, "The name of an environment's class, with `reset` and `step`", unread=[NO_SAMPLING])
    env_args: dict[str, Any] = key({}, "The keyword arguments with which that class is called", unread=NO_ENV)
    max_turns: Count = key(8, "The most turns that the model takes in an episode", unread=NO_TURNS)
    tool_timeout: Positive = key(
        30.0, "The seconds allowed for a call of a tool or an environment", unread=NO_TURNS, may_differ=RESUME
    )
    tool_workers: Count = key(
        64, "How many episodes are answered at once, each in a thread", unread=NO_TURNS, may_differ=INCIDENTAL
    )

    def faults(self, config: "Config") -> Iterator[str]:
        if config.command in RL_COMMANDS:
            yield from self._shape_faults(config)
        named = [("rollout.tools", tool) for tool in self.tools] + ([("rollout.env", self.env)] if self.env else [])
        for name, code in named:
            if "." not in code:
                yield f"{name}: {code} must be {NAME_FORMS}"
            if self.tools.count(code) > 1:
                yield f"rollout.tools lists {code} twice; list it once"
            if (style := config.prompt.style) != "chat":
                yield f"{name} needs the turns of a chat, which prompt={style} cannot show; use prompt=chat"
            if config.command == "diagnose":
                yield f"command=diagnose freezes completions of one turn, and cannot take {name}; leave it out"

    def _shape_faults(self, config: "Config") -> Iterator[str]:
        minibatches = config.train.minibatches
        stages = {f"curriculum.stages.{index}": stage for index, stage in enumerate(config.curriculum.stages)}
        for place, stage in (stages or {"": StageConfig()}).items():
            prompts_key, prompts = f"{place if stage.prompts else 'rollout'}.prompts", stage.prompts or self.prompts
            if minibatches is not None and minibatches > prompts:
                yield (
                    f"train.minibatches={minibatches} is more than {prompts_key}={prompts}; "
                    "a minibatch holds whole groups, so lower the first or raise the second"
                )
