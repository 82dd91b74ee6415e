"""Check a teacher against its student, from their files alone, and choose how it runs."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from rewards.errors import UserError
from trainer.config import AdapterConfig, Config, ModelConfig
from trainer.kernels.choice import backend_name
from trainer.model import ModelInfo, describe_model, load_model
from trainer.model.policy import Policy
from trainer.model.templates import rules_of
from trainer.runs.beginning import refuse_idle_adapter
from trainer.runs.runtime import Runtime, choose_path
from trainer.sampler.vllm import longest_sequence

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TeacherPlan:
    model: ModelConfig
    runtime: Runtime
    stop_ids: tuple[int, ...] = ()  # the teacher's ends of turn that the student lacks, and will learn to write

    def load(self) -> Policy:
        hardware = self.runtime.hardware
        log.info("Loading the teacher %s in %s", self.model.name, hardware.precision)
        with _in_the_teachers_keys():
            model = load_model(
                self.model, AdapterConfig(), frozen_dtype=hardware.dtype, device=hardware.device, trainable=False
            )
        return Policy(model, replace(hardware, gradient_checkpointing=False), self.runtime.fast)

    def describe(self) -> dict[str, Any]:
        """For the run's record, where `weights` guards a resume."""
        runtime = self.runtime
        return {
            "model": runtime.info.sources[-1].name,
            "weights": runtime.weights_identity,
            "precision": runtime.hardware.precision,
            "path": "fast" if runtime.fast else "plain",
            "backend": backend_name(runtime.hardware),
        } | ({"stop_ids": list(self.stop_ids)} if self.stop_ids else {})

    def for_student(self, student: ModelInfo) -> ModelInfo:
        """The student stops at the teacher's ends of turn too, or it would learn to write one and then run on."""
        return replace(student, stop_ids=(*student.stop_ids, *self.stop_ids))


def plan_teacher(config: Config, student: Runtime) -> TeacherPlan:
    model = ModelConfig(str(config.teacher.name), config.teacher.revision)
    with _in_the_teachers_keys():
        info = describe_model(model)
        if rules_of(student.info.tokenizer).revised:
            student.ranks.on_main(lambda: refuse_idle_adapter(info.sources[-1]))
    _check_vocabulary(config, student.info, info)
    longest = longest_sequence(config, student.info.max_positions)
    if info.max_positions is not None and info.max_positions < longest:
        raise UserError(
            f"teacher.name={model.name} has {info.max_positions} positions, but a prompt and its completion may take "
            f"{longest}; lower prompt.max_tokens or max_new_tokens"
        )
    if config.hardware.precision == "fp16" and not info.fp16_safe:
        raise UserError(f"teacher.name={model.name} overflows in fp16; set hardware.precision to auto, bf16 or fp32")
    whole = replace(config, adapter=AdapterConfig(), hardware=replace(config.hardware, strategy="ddp"))
    hardware, fast = choose_path(whole, info, student.ranks.device, "The teacher takes")
    learns = config.command != "evaluate" and rules_of(student.info.tokenizer).revised
    stop_ids = tuple(id for id in info.stop_ids if learns and id not in student.info.stop_ids)
    return TeacherPlan(model, replace(student, info=info, hardware=hardware, fast=fast), stop_ids)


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
    """The loader's messages name the student's keys."""
    try:
        yield
    except UserError as error:
        message = str(error).replace("model.name=", "teacher.name=").replace("model.revision", "teacher.revision")
        raise UserError(message if "teacher.name=" in message else f"teacher.name: {message}") from error
