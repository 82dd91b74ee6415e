"""The sections about updates: the optimiser, the steps, the choice of prompts and the KL penalty."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from rewards.user_code.loading import NAME_FORMS, is_name
from trainer.config import ranges, reading
from trainer.config.facts import BY_COMMAND, INCIDENTAL, LAUNCH, PER_LAUNCH, RESUME, Section, key, only, when
from trainer.config.ranges import Count, NonNegative, Positive, Share, must_be
from trainer.config.reading import NO_EVAL_SET, NO_ROLLOUTS, NO_STEPS, NO_TRAINING
from trainer.config.rollout import RL_COMMANDS

if TYPE_CHECKING:
    from trainer.config.root import Config

DIMUON_NEEDS_LORA = "optim=dimuon trains LoRA factors; add adapter=lora, or use optim=muon for full weights"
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
        if self.name not in SELECTORS and not is_name(self.name):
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
