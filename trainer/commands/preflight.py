"""The check before a paid run: try the config's own model, data, sampler and update, and save no weights."""

from __future__ import annotations

import math
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from evaluation.pages.curves import duration
from rewards.errors import UserError
from trainer.collect.rollout import Collector
from trainer.commands.sft import load_splits, sft_prompter
from trainer.commands.train import learn
from trainer.config import Config, ContestConfig
from trainer.contest.design import projected_seconds
from trainer.data.curriculum import Phase, take, without_shared
from trainer.diagnose.frozen import freeze, save_batch
from trainer.diagnose.record import refuse_several_ranks
from trainer.learn.batching import batch_sha256, split_minibatches
from trainer.learn.update import Learner
from trainer.methods import ScoreCentering
from trainer.methods.build import build_method, ignores_rewards
from trainer.methods.supervised import CrossEntropy
from trainer.preflight import cost, data, descent, episodes, parity, rounding
from trainer.preflight.table import Check, Checklist, check_folder, judge
from trainer.runs.defaults import with_command
from trainer.runs.kept_models import choose_metric
from trainer.runs.user_code import UserCode, guarded, load_method, load_rewards
from trainer.setup import Setup
from trainer.types import Completion, Group

FIXED_PROMPTS, FIXED_SIZE, FIXED_TOKENS = 4, 8, 512
REFRESH_TOKENS = 32
SIGNAL_GROUPS = 64  # drawn before a reward is said to give no signal


def run(config: Config) -> None:
    refuse_several_ranks("preflight")
    check_folder(Path(str(config.output_dir)))
    command = "sft" if data.is_supervised(config) else "train"
    setup, checks = Setup(with_command(config, command)), Checklist()
    folder = Path(str(config.output_dir))
    with closing(setup):
        if command == "sft":
            if config.sft.evaluate:  # its sets and their verifiers
                setup.evaluator(sft_prompter(setup))
            choose_metric(setup.config, rewarded=setup.rewarded)
            check_sft(setup, checks)
        else:
            check_rl(setup, checks, folder)
    checks.facts["run"] = setup.describe()  # The sampler is known only once it has started.
    checks.conclude(folder, command)


def check_rl(setup: Setup, checks: Checklist, folder: Path) -> None:
    config = setup.config
    method, mix = guarded(load_method(config, build_method), UserCode(setup.ranks)), load_rewards(config)
    phases, prompter = setup.phases()
    held_out = setup.evaluator(prompter).every_set if config.eval.name or config.eval.path else []
    phases, _ = without_shared(phases, [task for one in held_out for task in one.tasks], config)
    checks.add(cost.check_disk(config, setup.info, setup.hardware.optimizer, phases[-1].last_step))
    choose_metric(config, rewarded=setup.rewarded)
    stages = [f", stage {phase.number}" if len(phases) > 1 else "" for phase in phases]

    with setup.grader() as grader:
        for phase, stage in zip(phases, stages, strict=True):
            problems, total = [task.problem for task in phase.tasks], len(phase.tasks) + phase.too_long
            checks.add(
                data.check_solutions(f"reference solutions{stage}", problems, grader, "data", bool(prompter.shots))
            )
            what, remedy = "are skipped", "raise prompt.max_tokens, or lower max_new_tokens"
            checks.add(data.check_share(f"prompts too long{stage}", phase.too_long, total, what, data.TOO_LONG, remedy))
        for one in held_out:
            problems, key = (
                [task.problem for task in one.tasks],
                "eval" if one is held_out[0] else f"eval.sets.{one.label}",
            )
            checks.add(data.check_solutions(f"reference solutions, {key}", problems, grader, key, few_shot=False))

        learner, sampler = setup.load_learner(method, config.rollout.temperature)
        groups = setup.group_sampler(sampler, grader, prompter)
        # The fixed batch needs the sampler's top k whatever the method, and keeps its constant groups.
        fixed = replace(config.rollout, resample=0, mask_truncated=False)
        with checks.attempt("fixed batch"):
            first = replace(groups, episodes=groups.episodes and groups.episodes.first_turns())
            collector = Collector(fixed, config.reward, setup.ranks, ScoreCentering(), mix, first, seed=config.seed)
            check_fixed_batch(setup, learner, collector, phases[0], checks, folder)

        collector, timings = setup.collector(method, mix, groups), []
        for phase, stage in zip(phases, stages, strict=True):
            with checks.attempt(f"training step{stage}"):
                seconds = check_step(learner, collector, phases, phase, stage, checks, config)
                timings.append((phase.last_step - phase.first_step + 1, seconds))
        for phase, stage in zip(phases, stages, strict=True):
            what = f"prompts of up to {max(len(task.prompt) for task in phase.tasks)} + {phase.max_new_tokens} tokens"
            with checks.attempt(name := f"peak memory{stage}"):
                worst = partial(cost.worst_step, learner, collector, phase, config.hardware.sample_rows)
                checks.add(cost.check_memory(name, learner, worst, what))
        if len(timings) == len(phases):
            with checks.attempt("projected time"):
                evaluation = sum(
                    cost.evaluation_seconds(replace(config, eval=one.settings), groups, one.tasks) for one in held_out
                )
                if held_out and learner.teacher:
                    evaluation += cost.teacher_seconds(config, groups, held_out[0].tasks, learner.teacher)
                checks.add(cost.project(config, timings, evaluation))
                if config.contest != ContestConfig():
                    samples = sum(len(one.tasks) * one.settings.samples for one in held_out)
                    checks.add(project_contest(config, timings, evaluation, samples))


def project_contest(config: Config, timings: list[tuple[int, float]], evaluation: float, samples: int) -> Check:
    run = sum(steps * seconds for steps, seconds in timings)
    total = projected_seconds(config, run, evaluation, evaluation / max(samples, 1))
    detail = (
        f"up to {duration(total)} of this device, shared among the jobs that run at once, if every arm's step takes "
        "as long as this one. Rematches and the start of each run are not counted"
    )
    return Check("projected contest", "info", detail, {"seconds": total})


def check_fixed_batch(
    setup: Setup, learner: Learner, collector: Collector, phase: Phase, checks: Checklist, folder: Path
) -> None:
    def sample(size: int, tokens: int) -> list[Group]:
        shape = replace(phase, prompts=FIXED_PROMPTS, group_size=size, max_new_tokens=min(tokens, phase.max_new_tokens))
        return collector.collect(shape, step=1, position=0).groups

    def sample_again() -> list[Completion]:
        return [completion for group in sample(2, REFRESH_TOKENS) for completion in group.completions]

    config, new_tokens = setup.config, min(FIXED_TOKENS, phase.max_new_tokens)
    batch = freeze(sample(FIXED_SIZE, FIXED_TOKENS), config.model.name, setup.info, config.rollout, new_tokens)
    save_batch(batch, folder / "preflight")
    checks.facts["fixture"] = {"folder": "preflight", "sha256": batch.sha256}
    detail = f"{FIXED_PROMPTS} problems × {FIXED_SIZE}, saved in preflight/ with sha256 {batch.sha256[:16]}…"
    checks.add(Check("fixed batch", "info", detail, {"batch_sha256": batch_sha256(batch.completions)}))

    completions = parity.with_set_advantages(batch.completions)
    checks.add(*parity.check_fixed_batch(learner, completions))
    with checks.attempt("sampler refresh"):
        checks.add(*parity.check_moved(learner, completions, sample_again))
    with checks.attempt(descent.NAME):  # the completion that the model was least sure of has most to learn
        checks.add(descent.check_descent(learner, max(completions, key=_uncertainty)))


def _uncertainty(completion: Completion) -> float:
    """The summed entropy, or where the sampler gives none its estimate from the tokens drawn."""
    if completion.sampler_entropy is None and completion.sampler_logp is not None:
        return -completion.sampler_logp.sum().item()
    return completion.sampler_entropy or 0.0


def check_step(
    learner: Learner,
    collector: Collector,
    phases: list[Phase],
    phase: Phase,
    stage: str,
    checks: Checklist,
    config: Config,
) -> float:
    """Make a whole step as the run would, on the first rollout with any signal, and return its seconds."""
    groups: list[Group] = []
    position, step = 0, phase.first_step
    while True:
        started = time.perf_counter()
        rollout = collector.collect(phase, step, position)
        sampling = time.perf_counter() - started
        groups += rollout.groups
        position += rollout.drawn
        step += 1
        signal = ignores_rewards(config) or any(map(data.has_signal, rollout.groups))
        if signal or position >= SIGNAL_GROUPS:
            break
    reward_signal, *others = data.check_groups(groups, stage)
    if ignores_rewards(config):
        reward_signal = Check(reward_signal.name, "skip", "does not apply: only the teacher gives signal")
    checks.add(reward_signal, *others)
    if collector.groups.episodes:
        checks.add(*episodes.check_episodes(groups, bool(config.rollout.tools), learner, stage))
    minibatches = split_minibatches(rollout.groups, config.train.minibatches)
    with checks.attempt(name := rounding.NAME + stage):
        if len(minibatches) * config.train.epochs == 1:
            checks.add(Check(name, "skip", "does not apply: with one update a rollout, every ratio is 1"))
        else:
            checks.add(replace(rounding.check_rounding(learner, list(chain(*minibatches))), name=name))

    while True:
        scale = learner.stepper.scaler.get_scale()
        row = learn(learner, rollout, phases, phase, phase.first_step, config)
        # An fp16 run skips its first updates while the loss scale comes down.
        settling = scale > 1 and row["nonfinite"] > 0 and not learner.stepper.failures
        if row["updates"] or not settling:
            break
    seconds = sampling + row["time/update"]
    detail = (
        f"{seconds:.1f} s for {phase.prompts} × {phase.group_size}: {sampling:.1f} s to sample and grade, "
        f"{row['time/update']:.1f} s for {row['updates']} updates"
    )
    good = (settling or not row["nonfinite"]) and (row["updates"] > 0 or not signal)
    remedy = "some were not finite; lower optim.lr" if row["nonfinite"] else "the method's loss has no gradient"
    checks.add(judge(f"training step{stage}", good, detail, remedy, seconds=seconds, updates=row["updates"]))
    if "teacher_kl" in row:
        checks.add(parity.check_teacher(f"teacher{stage}", row["teacher_kl"], learner))
    return seconds


def check_sft(setup: Setup, checks: Checklist) -> None:
    config, size = setup.config, setup.config.sft.batch_size
    train, held_out, test = load_splits(setup)
    count, what = len(train.ids), f"are cut at sft.max_length={config.sft.max_length}"
    checks.add(Check("reward and sampler", "skip", "do not apply: supervised tuning samples and grades nothing"))
    checks.add(data.check_share("examples cut", train.cut, max(count, train.cut), what, data.CUT_OFF, "raise it"))

    steps = config.train.steps or math.ceil(config.train.epochs * count / size)
    checks.add(cost.check_disk(config, setup.info, setup.hardware.optimizer, steps))

    learner, _ = setup.load_learner(CrossEntropy(), temperature=1.0, dropout=True)
    batch = [replace(example) for example in take(train.completions, 0, size, config.seed)]
    checks.facts["fixture"] = {"batch_sha256": batch_sha256(batch)}
    with checks.attempt("fast against plain"):
        checks.add(parity.check_paths(learner, CrossEntropy(), batch))
    with checks.attempt(descent.NAME):
        checks.add(descent.check_descent(learner, max(batch, key=lambda example: example.trained_tokens)))

    longest = sorted(train.completions, key=lambda example: len(example.prompt) + len(example.ids))[-size:]
    with checks.attempt("peak memory"):
        worst = partial(cost.worst_update, learner, longest)
        checks.add(cost.check_memory("peak memory", learner, worst, f"the {len(longest)} longest examples"))

    with checks.attempt("training step"):
        started = time.perf_counter()
        outcome = learner.update(batch, config.optim.lr)
        seconds = time.perf_counter() - started
        if learner.stepper.failures:
            raise UserError(
                f"loss {outcome.loss:g}, gradient norm {outcome.grad_norm:g}; use a wider hardware.precision"
            )
        checks.add(Check("training step", "pass", f"{seconds:.1f} s for {size} examples", {"seconds": seconds}))
        learner.log_probabilities(batch)
        scoring = (time.perf_counter() - started - seconds) / size
        checks.add(cost.project(config, [(steps, seconds)], scoring * len(held_out.ids), scoring * len(test.ids)))
