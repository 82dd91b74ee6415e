"""What each config key may hold. `checks` tries every key here, and a part that is called directly tries its own."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from rewards.errors import UserError
from rewards.maths.extract import ANSWER_MODES
from trainer.keys import suggest

COMMANDS = ("train", "evaluate", "sft", "diagnose", "preflight", "contest")

CHOICES: dict[str, tuple[str, ...]] = {
    "command": COMMANDS,
    "hardware.device": ("auto", "cpu", "cuda"),
    "hardware.precision": ("auto", "fp32", "bf16", "fp16"),
    "hardware.attention": ("auto", "sdpa", "flash_attention_2", "flash_attention_3"),
    "hardware.kernels": ("auto", "torch", "cpu", "triton"),
    "hardware.optimizer": ("auto", "fused", "paged_8bit"),
    "hardware.strategy": ("ddp", "fsdp2"),
    "rollout.sampler": ("auto", "builtin", "vllm"),
    "eval.similarity": ("counts", "exact", "tfidf", "embedding"),
    "prompt.style": ("chat", "few_shot", "raw"),
    "optim.name": ("adamw", "muon", "dimuon"),
    "optim.schedule": ("constant", "linear", "cosine"),
    "adapter.name": ("none", "lora", "qlora"),
    "reward.answer": ANSWER_MODES,
    "checkpoint.models": ("last", "best", "all", "none"),
    "wandb.mode": ("online", "offline", "disabled"),
}

# What a value must be, the test, and the keys that it holds for. A null passes; N stands for any stage.
RANGES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "1 or more",
        lambda value: value >= 1,
        """hardware.sample_rows data.limit eval.limit eval.samples eval.max_new_tokens prompt.max_tokens adapter.rank
        curriculum.stop_after rollout.prompts rollout.group_size rollout.max_new_tokens train.steps train.epochs
        train.minibatches train.micro_batch_tokens train.max_nonfinite train.log_every reward.workers sft.batch_size
        data.size eval.size
        hardware.pass_tokens checkpoint.keep sweep.parallel curriculum.stages.N.steps curriculum.stages.N.prompts
        curriculum.stages.N.group_size curriculum.stages.N.max_new_tokens curriculum.stages.N.max_prompt_tokens
        rollout.max_turns rollout.tool_workers eval.max_prompt_tokens""",
    ),
    ("1 or more", lambda value: value >= 1, "train.stop_after train.holdout contest.tuning_seeds"),
    ("1 or more", lambda value: value >= 1, "contest.holdout contest.holdout_samples"),
    ("above 1", lambda value: value > 1, "contest.stress"),
    ("2 or more", lambda value: value >= 2, "sft.max_length"),
    ("0 or more", lambda value: value >= 0, "contest.widen"),
    ("above 0", lambda value: value > 0, "contest.budget"),
    ("a list of numbers above 0", lambda value: min(value, default=0) > 0, "contest.lrs contest.updates"),
    ("a list of one method or more", lambda value: bool(value) and all(map(str.strip, value)), "contest.methods"),
    ("a count of 2 or more, or a list of that many different seeds", lambda value: _are_seeds(value), "contest.seeds"),
    (
        "0 or more",
        lambda value: value >= 0,
        """eval.every eval.temperature prompt.shots optim.lr optim.weight_decay optim.max_grad_norm rollout.top_k
        rollout.resample kl.beta sft.holdout checkpoint.every checkpoint.minutes""",
    ),
    (
        "above 0",
        lambda value: value > 0,
        """hardware.cache_gb optim.eps adapter.alpha rollout.temperature train.max_seconds train.deadline
        reward.timeout rollout.tool_timeout kl.target""",
    ),
    ("above 0 and at most 1", lambda value: 0 < value <= 1, "eval.top_p eval.threshold rollout.top_p kl.gain"),
    ("at least 0 and below 1", lambda value: 0 <= value < 1, "adapter.dropout"),
    ("from 0 to 4294967295", lambda value: 0 <= value < 2**32, "seed sft.split_seed"),
    (
        "a share below 1 or a whole number of steps",
        lambda value: 0 <= value < 1 or (value >= 1 and value == int(value)),
        "optim.warmup",
    ),
    (
        "two numbers, each at least 0 and below 1",
        lambda value: len(value) == 2 and all(0 <= beta < 1 for beta in value),
        "optim.betas",
    ),
    ("[low, high] with low below high", lambda value: len(value) == 2 and value[0] < value[1], "reward.clamp"),
    ("a list of texts, none of them empty", all, "rollout.stop rollout.tools model.stop_tokens"),
    ("a list of one name or more", lambda value: len(value) > 0 and all(value), "reward.functions adapter.targets"),
    (
        "a name, not empty",
        bool,
        """model.name model.revision data.name data.split data.path data.problem_column data.answer_column eval.name
        eval.split eval.path eval.problem_column eval.answer_column sft.test_split sft.test_path diagnose.batch
        diagnose.checkpoint checkpoint.best_by wandb.project teacher.name teacher.revision data.task eval.task
        eval.embedder rollout.env model.chat_template""",
    ),
    (
        "maths, none, or a dotted path such as my_file.my_function",
        lambda value: value in ("maths", "none") or bool(re.fullmatch(r"(\w+\.)+\w+(#\w+)?", str(value))),
        "reward.verifier data.verifier eval.verifier curriculum.stages.N.data.verifier",
    ),
    (
        "a Hub id such as me/my-model",
        lambda value: bool(re.fullmatch(r"(\w[\w.-]*/)?\w([\w.-]{0,94}\w)?", value, re.ASCII)),
        "hub.repo",
    ),
]
RULES = {key: (wanted, holds) for wanted, holds, keys in RANGES for key in keys.split()}

# `checks` sees these in the config, and `optim` in the parameters that it is given.
DIMUON_NEEDS_LORA = "optim=dimuon trains LoRA factors; add adapter=lora, or use optim=muon for full weights"
PAGED_CANNOT_SHARD = "hardware.optimizer=paged_8bit cannot be sharded; set it to fused, or set hardware.strategy=ddp"


def _are_seeds(value: Any) -> bool:
    if not isinstance(value, list):
        return type(value) is int and 2 <= value <= 10_000
    return all(type(seed) is int and 0 <= seed < 2**32 for seed in value) and len(set(value)) == len(value) > 1


def check_value(key: str, value: Any) -> None:
    """Raise UserError unless the dotted key may hold this value."""
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, float) and not math.isfinite(item) for item in items):
        raise UserError(f"{key} must be finite, not {value}")
    general = re.sub(r"^eval\.sets\.[^.]+\.", "eval.", key)  # a further set's keys are those of `eval`
    if general in CHOICES and value not in CHOICES[general]:
        hint = suggest(str(value), CHOICES[general])
        raise UserError(f"unknown choice {key}={value}{hint} (choose from {', '.join(CHOICES[general])})")
    shown = json.dumps(value, default=str)
    if ".filter." in key and not (isinstance(value, list) and value):
        raise UserError(f"{key} must be a list of the values to keep, such as [1,2], not {shown}")
    if rule := RULES.get(re.sub(r"\.\d+\.", ".N.", general)):
        wanted, holds = rule
        if any(isinstance(item, list | dict) for item in items) or not holds(value):
            raise UserError(f"{key} must be {wanted}, not {shown}")
