"""Settle what a command runs on. A run that has already begun keeps its tokenizer, its sampler and its prompts."""

import logging
from dataclasses import replace
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers

from evaluation.files.runs import CONTEST_FILE
from trainer.collect.build import build_episodes
from trainer.config import Config
from trainer.envs.build import build_world
from trainer.model import ModelInfo, describe_model
from trainer.model.build import plan_model, refuse_idle_adapter
from trainer.model.teacher_plan import plan_teacher
from trainer.model.templates import PromptRules
from trainer.model.tokenizer import load_tokenizer_as
from trainer.objects import NO_OBJECTS, Objects
from trainer.runs.folder import begun_record
from trainer.runtime import Runtime
from trainer.sampler.build import plan_sampler
from trainer.sampler.vllm import longest_sequence
from trainer.system.hardware import refuse_unseen_gpu
from trainer.system.ranks import Ranks
from trainer.system.stopping import Stopper
from trainer.system.user_code import UserCode

log = logging.getLogger(__name__)


def plan_runtime(config: Config, objects: Objects = NO_OBJECTS) -> Runtime:
    """Choose the ranks, kernels and sampler. No weights are read, so bad input is found before they load."""
    transformers.utils.logging.disable_progress_bar()
    if config.adapter.name != "qlora":  # peft imports bitsandbytes, which then warns about its 4-bit kernels.
        logging.getLogger("bitsandbytes.backends").setLevel(logging.ERROR)
    stopper, samples = Stopper(config.train), config.command != "sft" or config.sft.evaluate
    world = build_world(config, objects, samples)  # Tools' workers are forked before the ranks start their threads.

    ranks = Ranks(config.hardware)
    config.output_dir = ranks.gather(config.output_dir)[0]  # A fresh folder is named by the clock of rank 0.
    folder = Path(config.output_dir) if config.output_dir else None
    record = ranks.on_main(lambda: begun_record(folder)) if folder else None
    begun = record["run"] if record else None
    if ranks.device.type == "cuda":
        # On Hopper, SDPA prefers cuDNN, which builds a plan for every new length. The switch holds for the whole run,
        # because checkpointed layers call SDPA again in the backward pass.
        torch.backends.cuda.enable_cudnn_sdp(False)
    elif config.hardware.device == "auto" and not (begun and begun["hardware"]["device"] == "cpu"):
        refuse_unseen_gpu()

    info = describe_model(config.model)
    info = _keep_tokenizer(info, begun, config) if begun else info
    model = plan_model(config, info, ranks)
    sampler = plan_sampler(config, model, begun)
    info.tokenizer.prompt_rules = ranks.on_main(lambda: _prompt_rules(info, folder))
    teacher = None
    if config.teacher.name and config.reads_teacher:
        teacher = plan_teacher(config, model, longest_sequence(config, info.max_positions))
        # The student stops at the teacher's ends of turn too, or it would learn to write one and then run on.
        model.info = replace(model.info, stop_ids=(*info.stop_ids, *teacher.stop_ids))
    if world and world.tools:
        model.info = replace(model.info, tools=world.tools.schemas)
    episodes = build_episodes(config, model.info, world) if world and samples else None
    user_code = UserCode(ranks, stopper.watchdog)
    return Runtime(config, objects, ranks, model, sampler, teacher, episodes, stopper, user_code)


def _keep_tokenizer(info: ModelInfo, begun: dict[str, Any], config: Config) -> ModelInfo:
    """A run goes on with the class of tokenizer that it began with, or its prompts would change."""
    current = type(info.tokenizer).__name__
    kept = None if begun["tokenizer"] == current else load_tokenizer_as(info.sources, info.config, begun["tokenizer"])
    if kept is None or type(kept) is type(info.tokenizer):
        return info
    message = "%s keeps the %s that it began with; a new run would take %s"
    log.warning(message, config.output_dir, type(kept).__name__, current)
    kept.chat_template = info.tokenizer.chat_template
    return replace(info, tokenizer=kept)


def _prompt_rules(info: ModelInfo, folder: Path | None) -> PromptRules:
    """Take the rules from the run itself, or else from another run of its contest, which may last for days."""
    contests = [parent for parent in folder.parents if (parent / CONTEST_FILE).is_file()] if folder else []
    others = (file.parent for contest in contests for file in contest.glob("*/**/config.yaml"))
    runs = chain([folder] if folder else [], others)  # The search of a contest's folder stops at the first begun run.
    if record := next(filter(None, map(begun_record, runs)), None):
        rules = PromptRules(**record["run"]["prompts"])
    else:
        refuse_idle_adapter(info.sources[-1])
        rules = PromptRules(datetime.now().isoformat(timespec="seconds"))
    return rules if "strftime_now" in str(info.tokenizer.chat_template) else replace(rules, clock=None)
