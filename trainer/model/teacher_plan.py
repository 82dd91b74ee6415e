"""Check a teacher against its student, from their small files alone, and choose how the teacher runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from rewards.errors import UserError
from trainer.config import AdapterConfig, Config, ModelConfig
from trainer.kernels.choice import backend_name
from trainer.model import ModelInfo, describe_model
from trainer.model.build import ModelPlan, plan_model, refuse_idle_adapter
from trainer.model.policy import Policy
from trainer.model.templates import rules_of


@dataclass(frozen=True)
class TeacherPlan:
    model: ModelPlan
    stop_ids: tuple[int, ...]  # The student lacks these tokens for the end of a turn, and will learn to write them.

    def load(self) -> Policy:
        with _in_the_teachers_keys():
            return self.model.load_frozen()

    def describe(self) -> dict[str, Any]:
        """Return the teacher's part of the run's record."""
        hardware = self.model.hardware
        facts = self.model.describe() | {"precision": hardware.precision, "backend": backend_name(hardware)}
        return facts | ({"stop_ids": list(self.stop_ids)} if self.stop_ids else {})


def plan_teacher(config: Config, student: ModelPlan, longest: int) -> TeacherPlan:
    """`longest` is the most tokens that a prompt and its completion can have."""
    model = ModelConfig(str(config.teacher.name), config.teacher.revision, fast=config.model.fast)
    revised = rules_of(student.info.tokenizer).revised
    with _in_the_teachers_keys():
        info = describe_model(model)
        if revised:
            student.ranks.on_main(lambda: refuse_idle_adapter(info.sources[-1]))
    _check_vocabulary(config, student.info, info)
    if info.max_positions is not None and info.max_positions < longest:
        raise UserError(
            f"teacher.name={model.name} has {info.max_positions} positions, but a prompt and its completion may take "
            f"{longest}; lower prompt.max_tokens or max_new_tokens"
        )
    if config.hardware.precision == "fp16" and not info.fp16_safe:
        raise UserError(f"teacher.name={model.name} overflows in fp16; set hardware.precision to auto, bf16 or fp32")
    # Every rank holds the whole teacher, which is never trained.
    hardware = replace(config.hardware, strategy="ddp", gradient_checkpointing=False)
    own = replace(config, model=model, adapter=AdapterConfig(), hardware=hardware)
    learns = config.command != "evaluate" and revised
    stop_ids = tuple(id for id in info.stop_ids if learns and id not in student.info.stop_ids)
    return TeacherPlan(plan_model(own, info, student.ranks, "The teacher"), stop_ids)


def _check_vocabulary(config: Config, student: ModelInfo, teacher: ModelInfo) -> None:
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    if ours != theirs:
        token, _ = min(ours.items() ^ theirs.items(), key=lambda item: item[::-1])
        ids = [vocabulary.get(token, "no id") for vocabulary in (theirs, ours)]
        fault = f"{len(theirs):,} tokens against {len(ours):,}; {token!r:.40} has {ids[0]} against {ids[1]}"
    elif teacher.config.vocab_size < min(len(ours), student.config.vocab_size):
        fault = f"it scores only {teacher.config.vocab_size:,} of the {len(ours):,} tokens"
    else:
        return
    raise UserError(
        f"teacher.name={config.teacher.name} has another vocabulary than model.name={config.model.name} ({fault}); "
        "choose a teacher with the same tokenizer"
    )


@contextmanager
def _in_the_teachers_keys() -> Iterator[None]:
    """Make the loader's errors, which name the student's keys, name the teacher's instead."""
    try:
        yield
    except UserError as error:
        message = str(error).replace("model.name=", "teacher.name=").replace("model.revision", "teacher.revision")
        raise UserError(message if "teacher.name=" in message else f"teacher.name: {message}") from error
