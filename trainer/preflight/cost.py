"""Estimate what the run will take: its peak memory, its time and its disk space."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import psutil
import torch

from trainer.collect.groups import GroupSampler
from trainer.collect.rollout import Collector
from trainer.collect.teacher_kl import HeldOutKL
from trainer.config import Config
from trainer.data.curriculum import Stage
from trainer.data.tasks import Task
from trainer.learn.teacher import Teacher
from trainer.learn.update import Learner
from trainer.model import ModelInfo
from trainer.preflight.data import spread
from trainer.preflight.parity import with_set_advantages
from trainer.preflight.table import Check, judge
from trainer.runs.space import REMEDY, measure_space
from trainer.sampler import Request
from trainer.sampler.vllm import VllmSampler
from trainer.types import Completion

GIB = 2**30
NEARLY_FULL = 0.95


def check_memory(name: str, learner: Learner, work: Callable[[], Any], what: str) -> Check:
    peak, total = _peak_memory(learner.device, work)
    asked, used = learner.batcher.asked_tokens, learner.batcher.tokens
    detail = f"{peak / GIB:.2f} of {total / GIB:.1f} GiB with {what}"
    remedy = f"it fitted only at train.micro_batch_tokens={used}" if used < asked else "that leaves little room"
    good = used == asked and peak <= NEARLY_FULL * total
    return judge(name, good, detail, remedy, "warn", peak_bytes=peak, total_bytes=total, micro_batch_tokens=used)


def _peak_memory(device: torch.device, work: Callable[[], Any]) -> tuple[int, int]:
    """Return the peak bytes in use during `work`, and the device's total. On a GPU, `work` may report its own peak."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        peak = work() or torch.cuda.max_memory_allocated(device)
        return peak, torch.cuda.get_device_properties(device).total_memory
    # The system's own high-water mark would count the copies that earlier checks made.
    process, done = psutil.Process(), threading.Event()
    peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return peak, psutil.virtual_memory().total


def worst_step(learner: Learner, collector: Collector, stage: Stage, sample_rows: int) -> int | None:
    """Fill the sampler with the longest prompts, let no completion stop early, and update on full micro-batches.

    Return the peak in bytes if torch's own count is too high, as it is when it includes the memory of a sleeping vLLM.
    """
    sampler = collector.groups.sampler
    longest = sorted((task.prompt for task in stage.tasks), key=len, reverse=True)
    rows = min(stage.prompts * stage.group_size, sample_rows)
    prompts = [longest[row // stage.group_size % len(longest)] for row in range(rows)]
    requests = [Request(prompt, seed, stage.max_new_tokens) for seed, prompt in enumerate(prompts)]
    sampler.refresh()
    done = dict(sampler.generate(requests, replace(collector.sampling, stop_ids=(), ends=None)))
    sampler.release()
    freed = sampler.freed if isinstance(sampler, VllmSampler) else 0
    if freed:
        sampling = torch.cuda.max_memory_allocated(learner.device)
        torch.cuda.reset_peak_memory_stats(learner.device)
    # Memory peaks in the second micro-batch, when the gradients of the first are held. Later ones add nothing.
    enough = 2 * math.ceil(learner.batcher.tokens / stage.max_new_tokens)
    worst_update(learner, with_set_advantages([done[row] for row in range(min(rows, enough))]))
    return max(sampling, torch.cuda.max_memory_allocated(learner.device) - freed) if freed else None


def worst_update(learner: Learner, batch: list[Completion]) -> None:
    list(learner.learn([batch] * 2, [0.0] * 2))  # The second update also holds the optimiser's state.


def evaluation_seconds(config: Config, groups: GroupSampler, tasks: Sequence[Task]) -> float:
    """Time the evaluation of enough problems to fill the sampler, and scale that to the whole set."""
    settings = config.eval
    chosen = dict(enumerate(spread(tasks, max(4, config.hardware.sample_rows // settings.samples))))
    sampling = groups.reader.sampling(temperature=settings.temperature, top_p=settings.top_p)
    started = time.perf_counter()
    groups.sampler.refresh()
    list(groups.sample(chosen, settings.samples, settings.max_new_tokens, sampling, config.seed, "eval"))
    groups.sampler.release()
    return (time.perf_counter() - started) * len(tasks) / len(chosen)


def teacher_seconds(config: Config, groups: GroupSampler, tasks: Sequence[Task], teacher: Teacher) -> float:
    """Estimate the seconds that measuring the KL to the teacher adds to an evaluation."""
    chosen = spread(tasks, config.hardware.sample_rows)
    started = time.perf_counter()
    HeldOutKL(teacher, groups, chosen, config.eval.max_new_tokens, config.seed).measure()
    return (time.perf_counter() - started) * len(tasks) / len(chosen)


def project(config: Config, stages: Sequence[tuple[int, float]], evaluation: float, test: float = 0.0) -> Check:
    """Project the run's time from each stage's (steps, seconds a step), and the seconds of an evaluation and test."""
    steps, training = sum(count for count, _ in stages), sum(count * seconds for count, seconds in stages)
    between = (steps - 1) // config.eval.every if config.eval.every else 0
    evaluations = 2 + between if evaluation else 0
    total = training + evaluations * evaluation + test
    detail = f"{_clock(total)} on this device: {steps} steps in {_clock(training)}"
    if evaluations:
        detail += f", and {evaluations} evaluations of {_clock(evaluation)}"
    limit = config.train.max_seconds
    early = limit is not None and training > limit
    if early:
        detail += f"; train.max_seconds={limit:g} will stop it early"
    metrics = {"seconds": total, "steps": steps, "evaluations": evaluations, "evaluation_seconds": evaluation}
    return Check("projected time", "warn" if early else "info", detail, metrics)


def check_disk(config: Config, info: ModelInfo, kernel: str, steps: int) -> Check:
    """Check the free space on the disk of this `output_dir`, which should be the disk that the run will use."""
    space = measure_space(config, info, kernel, steps)
    fits = space.needed <= space.free
    return judge("disk", fits, str(space), REMEDY, needed_bytes=space.needed, free_bytes=space.free)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=math.ceil(seconds)))
