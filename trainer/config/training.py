"""The sections that say how the model learns: `rollout`, `reward`, `optim`, `train` and `kl`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from rewards.maths.extract import ANSWER_MODES
from rewards.user_code.loading import NAME_FORMS
from rewards.verifiers import CORRECTNESS, NONE
from trainer.config import ranges, reading
from trainer.config.data import GENERATORS, MATH_500, WORD_PROBLEMS, EvalConfig, StageConfig
from trainer.config.facts import BY_COMMAND, INCIDENTAL, LAUNCH, PER_LAUNCH, RESUME, Section, key, only, when
from trainer.config.ranges import Count, Name, Natural, NonNegative, Positive, Share, Texts, must_be
from trainer.config.reading import NO_EVAL_SET, NO_ROLLOUTS, NO_SAMPLING, NO_STEPS, NO_TRAINING, REPLAYED

if TYPE_CHECKING:
    from trainer.config.root import Config

RL_COMMANDS = ("train", "diagnose", "preflight")
DIMUON_NEEDS_LORA = "optim=dimuon trains LoRA factors; add adapter=lora, or use optim=muon for full weights"


def _set_by_every_stage(config: "Config", name: str) -> str | None:
    own = [getattr(stage, name.removeprefix("rollout.")) for stage in config.curriculum.stages]
    return "every stage of the curriculum sets its own" if own and all(own) else None


NO_DRAWS = [NO_ROLLOUTS, REPLAYED]
NO_SHAPE = [*NO_DRAWS, _set_by_every_stage]
NO_TURNS = [
    NO_SAMPLING,
    when(lambda config: not (config.rollout.tools or config.rollout.env), "there is no rollout.tools or rollout.env"),
]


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
    max_turns: Count = key(8, "The most turns that the model takes in an episode", unread=NO_TURNS)
    tool_timeout: Positive = key(
        30.0, "The seconds allowed for a tool call, a `reset` or a `step`", unread=NO_TURNS, may_differ=RESUME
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
ORDERED = must_be("[low, high] with low below high", lambda ends: len(ends) == 2 and ends[0] < ends[1])


@dataclass
class RewardConfig(Section):
    answer: str = key("marked", "Where to find the answer in a completion", choices=ANSWER_MODES)
    functions: ranges.Names = key(
        ["rewards.correctness"], "The reward functions, each a dotted path or `file.py:name`", unread=[NO_REWARDS]
    )
    weights: list[float] | None = key(None, "The weight of each function; null gives each 1", unread=[NO_REWARDS])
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

    def faults(self, config: "Config") -> Iterator[str]:
        functions, weights = self.functions, self.weights
        if weights is not None and len(weights) != len(functions):
            yield f"reward.weights has {len(weights)} entries for {len(functions)} reward.functions; give one for each"
        for name in functions:
            if "." not in name:
                yield f"reward.functions: {name} must be {NAME_FORMS}"


Betas = Annotated[list[ranges.BelowOne], must_be("two numbers", lambda betas: len(betas) == 2)]
Warmup = Annotated[NonNegative, must_be("a share below 1 or a whole number of steps", lambda x: x < 1 or x == int(x))]


@dataclass
class OptimConfig(Section):
    name: str = key("adamw", "The optimiser, which `optim=` sets", choices=("adamw", "muon", "dimuon"))
    lr: NonNegative = key(
        1e-6,
        "The peak learning rate; its [default](optimisers.md) follows `optim`, `adapter` and `command`",
        sticky=True,
    )
    betas: Betas = key([0.9, 0.95], "AdamW's two betas; Dimuon uses the first")
    eps: Positive = key(1e-8, "AdamW's epsilon", unread=[reading.NOT_ADAMW])
    weight_decay: NonNegative = key(0.0, "Decoupled weight decay, which spares biases and the gains of norms")
    max_grad_norm: NonNegative | None = key(1.0, "The norm to clip gradients to; null or 0 turns clipping off")
    schedule: str = key("constant", "How the learning rate changes", choices=("constant", "linear", "cosine"))
    warmup: Warmup = key(0.0, "The length of the warm-up: below 1 a share of the first stage, and from 1 in steps")

    def faults(self, config: "Config") -> Iterator[str]:
        if self.name == "dimuon" and config.adapter.name == "none" and config.command != "evaluate":
            yield DIMUON_NEEDS_LORA


SFT_BY_STEPS = when(lambda config: config.command == "sft" and config.train.steps, "train.steps takes its place")
NO_EXAMPLES = when(lambda config: config.command == "evaluate" and not config.prompt.shots, BY_COMMAND)


@dataclass
class TrainConfig(Section):
    steps: Count | None = key(
        None,
        "How many steps to take; null is the curriculum's total, or else once through the data",
        unread=[NO_STEPS],
        may_differ=RESUME | LAUNCH,
    )
    epochs: Count = key(1, "The epochs over each rollout, or over SFT's data", unread=[NO_TRAINING, SFT_BY_STEPS])
    minibatches: Count | None = key(
        None, "The updates in each epoch; null is 4, or one for each prompt if there are fewer", unread=[NO_ROLLOUTS]
    )
    micro_batch_tokens: Count | None = key(
        None,
        "The most tokens in a micro-batch; null is `hardware.pass_tokens`, or else 4,096 on a GPU",
        unread=[reading.NO_MICRO_BATCHES],
        may_differ=PER_LAUNCH,
    )
    max_seconds: Positive | None = key(
        None,
        "Stop after this long in training, counted anew on a resume",
        unread=[NO_TRAINING],
        may_differ=PER_LAUNCH,
    )
    deadline: Positive | None = key(
        None, "The Unix time by which the run must have evaluated, saved and ended", may_differ=INCIDENTAL
    )
    max_nonfinite: Count = key(
        3, "Stop after this many updates in a row that are not finite", unread=[NO_TRAINING], may_differ=INCIDENTAL
    )
    log_every: Count = key(
        1,
        "The steps between logs to the console and wandb; `metrics.jsonl` gets every step",
        unread=[NO_STEPS],
        may_differ=INCIDENTAL,
    )
    stop_after: Count | None = key(
        None,
        "Evaluate and stop after this step; the learning rate still follows the schedule for `steps`",
        unread=[only("train")],
        may_differ=PER_LAUNCH,
    )
    holdout: Count | None = key(
        None,
        "Keep this many problems out of training, and evaluate on them in place of the evaluation sets",
        unread=[only("train")],
    )
    entropy_bonus: NonNegative = key(
        0.0, "Subtract this times each token's entropy from its loss, to keep exploring", unread=[NO_ROLLOUTS]
    )
    fork: str | None = key(
        None,
        "Start from this `checkpoints/step-N` of another run, with its optimiser state and its place in the data",
        unread=[only("train", "sft")],
        may_differ=INCIDENTAL,  # The record's `forked_at` holds the step, which may not differ.
        input="folder",
    )
    baseline: bool = key(True, "Evaluate before the first step", unread=[NO_STEPS, NO_EVAL_SET], may_differ=INCIDENTAL)
    accept_edits: bool = key(
        False,
        "Resume although your code, or a column that it reads, has changed",
        unread=[reading.NOT_IN_DIAGNOSIS],
        may_differ=PER_LAUNCH,
    )
    keep_shared: bool = key(
        False,
        "Also train on the problems that are in an evaluation set",
        unread=[reading.NOT_IN_DIAGNOSIS, NO_EXAMPLES, NO_EVAL_SET],
        may_differ=INCIDENTAL,  # A resume and a comparison look at the problems that were really trained on.
        sticky=True,
    )


SELECTORS = {"in_order": "trainer.selection.InOrder", "middling": "trainer.selection.Middling"}


@dataclass
class SelectorConfig(Section):
    name: str = key("in_order", "What chooses each step's problems: `in_order`, `middling`, or a class of your own")
    args: dict[str, Any] = key({}, "The arguments of that class")

    def faults(self, config: "Config") -> Iterator[str]:
        if self.name not in SELECTORS and not names_code(self.name):
            yield f"selector.name={self.name} must be {', '.join(SELECTORS)}, or {NAME_FORMS}"


FIXED_BETA = when(lambda config: config.kl.target is None, "without kl.target, kl.beta is fixed")


@dataclass
class KLConfig(Section):
    beta: NonNegative = key(0.0, "The weight β of the KL penalty; at 0, no reference model is loaded")
    target: Positive | None = key(None, "Adapt β so that the KL approaches this value", unread=[NO_STEPS])
    gain: Share = key(0.1, "How fast β adapts", unread=[NO_STEPS, FIXED_BETA])

    def faults(self, config: "Config") -> Iterator[str]:
        if config.command == "sft" and self.beta:
            yield "the KL penalty is for RL; add kl.beta=0 kl.target=null to command=sft"
        if config.command in RL_COMMANDS and self.target is not None and self.beta == 0:
            yield "kl.target adapts kl.beta, which is 0; set a starting value such as kl.beta=0.04, or kl.target=null"
