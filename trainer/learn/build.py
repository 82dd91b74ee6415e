"""Load the policy, its reference and its teacher, and build the learner around them."""

import logging

import torch

from trainer.config import Config
from trainer.learn.earlier import carries_changes
from trainer.learn.method_weights import method_weights
from trainer.learn.micro_batches import build_micro_batcher
from trainer.learn.stepper import OptimStepper
from trainer.learn.teacher import Teacher
from trainer.learn.update import Learner
from trainer.methods.protocol import Method, unwrapped
from trainer.model.policy import Policy
from trainer.runtime import Runtime
from trainer.sampler import Sampler
from trainer.system.ranks import Ranks

log = logging.getLogger(__name__)


def load_learner(runtime: Runtime, method: Method, temperature: float = 1.0) -> tuple[Learner, Sampler]:
    """Return the learner, and a sampler of the same weights. They are made together, since their order matters."""
    config, ranks, supervised = runtime.config, runtime.ranks, runtime.config.command == "sft"
    if config.adapter.name != "none" and config.adapter.dropout and not supervised:
        log.warning("adapter.dropout=%g is off in RL, where it would corrupt the ratios", config.adapter.dropout)
    runtime.sampler.check()
    runtime.start_scorers()
    torch.manual_seed(config.seed)  # LoRA starts from the same factors on every rank.
    policy = runtime.model.load_trainable(temperature, dropout=supervised)

    # A built-in sampler may copy the model before it is sharded. vLLM starts last, to see how much memory is left.
    own_copy = ranks.sharded and (not supervised or config.sft.evaluate)
    builtin = runtime.sampler.start(policy, runtime.resources, own_copy) if runtime.sampler.name == "builtin" else None
    if ranks.sharded:
        ranks.shard(policy)
    reference = None
    if config.kl.beta and config.adapter.name == "none" and not carries_changes(policy):
        # The policy starts from fp32 weights, so a rounded reference would have a KL from it at the first step.
        reference = runtime.model.load_frozen(temperature, torch.float32)
    learner = build_learner(policy, method, config, ranks, reference, load_teacher(runtime))
    return learner, builtin or runtime.sampler.start(policy, runtime.resources, own_copy)


def load_teacher(runtime: Runtime) -> Teacher | None:
    if runtime.teacher is None:
        return None
    policy = runtime.teacher.load()
    return Teacher(policy, build_micro_batcher(policy, runtime.config, runtime.ranks))


def build_learner(
    policy: Policy,
    method: Method,
    config: Config,
    ranks: Ranks,
    reference: Policy | None = None,
    teacher: Teacher | None = None,
) -> Learner:
    return Learner(
        policy,
        method,
        build_micro_batcher(policy, config, ranks),
        OptimStepper(
            policy, config.optim, config.train.max_nonfinite, method_weights(unwrapped(method), policy, config)
        ),
        max_new_tokens=config.rollout.max_new_tokens,
        beta=config.kl.beta,
        reference=reference,
        supervised=config.command == "sft",
        teacher=teacher,
        entropy_bonus=0.0 if config.command == "sft" else config.train.entropy_bonus,
    )
