"""The check before a paid run: try the config's own model, data, sampler and update, and save no weights."""

import time
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from evaluation.metrics.names import duration
from rewards.errors import UserError
from trainer.collect.build import build_grader, build_group_sampler, build_rewarder, build_selection
from trainer.collect.rollout import Collector, Rollout
from trainer.collect.training_data import TrainingData, load_training_data
from trainer.commands.sft import load_supervised_data
from trainer.commands.train import update
from trainer.config import Config, ContestConfig
from trainer.contest.design import projected_seconds
from trainer.data.curriculum import Stage, take
from trainer.diagnose.frozen import freeze, save_batch
from trainer.diagnose.record import refuse_several_ranks
from trainer.learn.batching import batch_sha256, split_minibatches
from trainer.learn.build import load_learner
from trainer.learn.update import Learner
from trainer.methods import ScoreCentering
from trainer.methods.guarded import guarded, load_method
from trainer.methods.protocol import needs_group
from trainer.methods.supervised import CrossEntropy
from trainer.model import ModelInfo
from trainer.preflight import cost, data, parity
from trainer.preflight.table import Check, Checklist, check_folder, judge
from trainer.preflight.update import DESCENT, ROUNDING, check_descent, check_rounding
from trainer.runs.beginning import plan_runtime
from trainer.runs.defaults import with_command
from trainer.runs.kept_models import choose_metric
from trainer.runtime import Runtime
from trainer.types import Completion, Group

FIXED_PROMPTS, FIXED_SIZE, FIXED_TOKENS = 4, 8, 512
REFRESH_TOKENS = 32
SIGNAL_GROUPS = 64  # This many groups are drawn before a reward is said to give no signal.


def run(config: Config) -> None:
    refuse_several_ranks("preflight")
    check_folder(folder := Path(str(config.output_dir)))
    command = "sft" if data.is_supervised(config) else "train"
    runtime, checks = plan_runtime(with_command(config, command)), Checklist()
    with runtime.resources:
        (check_sft if command == "sft" else check_rl)(runtime, checks)
    checks.facts["run"] = runtime.describe()  # The sampler is known only once it has started.
    checks.conclude(folder, command)


def check_rl(runtime: Runtime, checks: Checklist) -> None:
    config, model = runtime.config, runtime.model
    method, rewarder = guarded(load_method(config), runtime.user_code), build_rewarder(runtime)
    loaded = load_training_data(runtime)
    stages, held_out = loaded.stages, loaded.evaluator.sets if loaded.evaluator else []
    checks.add(cost.check_disk(config, model.info, model.hardware.optimizer, stages[-1].last_step))
    choose_metric(config, rewarded=loaded.evaluator.rewarded if loaded.evaluator else ())
    check_problems(runtime, loaded, checks)
    selection = build_selection(runtime, loaded.problems["data"])

    learner, sampler = load_learner(runtime, method, config.rollout.temperature)
    groups = build_group_sampler(runtime, sampler, loaded.prompter)
    with checks.attempt("fixed batch"):
        # The fixed batch needs the sampler's top k whatever the method, and keeps the groups with equal rewards.
        fixed = replace(config, rollout=replace(config.rollout, resample=0, mask_truncated=False))
        first_turns = replace(groups, episodes=groups.episodes and groups.episodes.first_turns())
        collector = Collector(fixed, ScoreCentering(), rewarder, first_turns)
        check_fixed_batch(model.info, learner, collector, stages[0], checks)

    collector, timings = Collector(config, method, rewarder, groups, selection), []
    for stage in stages:
        with checks.attempt(f"training step{_suffix(stage, stages)}"):
            seconds = check_step(learner, collector, stages, stage, checks)
            timings.append((stage.last_step - stage.first_step + 1, seconds))
    for stage in stages:
        what = f"prompts of up to {max(len(task.prompt) for task in stage.tasks)} + {stage.max_new_tokens} tokens"
        with checks.attempt(name := f"peak memory{_suffix(stage, stages)}"):
            worst = partial(cost.worst_step, learner, collector, stage, config.hardware.sample_rows)
            checks.add(cost.check_memory(name, learner, worst, what))
    if len(timings) < len(stages):
        return
    with checks.attempt("projected time"):
        seconds = sum(cost.evaluation_seconds(replace(config, eval=s.settings), groups, s.tasks) for s in held_out)
        if held_out and learner.teacher:
            seconds += cost.teacher_seconds(config, groups, held_out[0].tasks, learner.teacher)
        checks.add(cost.project(config, timings, seconds))
        if config.contest != ContestConfig():
            samples = sum(len(one.tasks) * one.settings.samples for one in held_out)
            checks.add(project_contest(config, timings, seconds, samples))


def _suffix(stage: Stage, stages: list[Stage]) -> str:
    """Return what a check's name gains in a run of several stages."""
    return f", stage {stage.number}" if len(stages) > 1 else ""


def check_problems(runtime: Runtime, loaded: TrainingData, checks: Checklist) -> None:
    few_shot, remedy = bool(loaded.prompter.shots), "raise prompt.max_tokens, or lower max_new_tokens"
    with build_grader(runtime) as grader:
        for stage in loaded.stages:
            problems, suffix = [task.problem for task in stage.tasks], _suffix(stage, loaded.stages)
            checks.add(data.check_solutions(f"reference solutions{suffix}", problems, grader, "data", few_shot))
            name, total = f"prompts too long{suffix}", len(problems) + stage.too_long
            checks.add(data.check_share(name, stage.too_long, total, "are skipped", data.TOO_LONG, remedy))
        for key, problems in (loaded.evaluator.problems if loaded.evaluator else {}).items():
            checks.add(data.check_solutions(f"reference solutions, {key}", problems, grader, key, few_shot=False))


def project_contest(config: Config, timings: list[tuple[int, float]], evaluation: float, samples: int) -> Check:
    run = sum(steps * seconds for steps, seconds in timings)
    total = projected_seconds(config, run, evaluation, evaluation / max(samples, 1))
    detail = (
        f"up to {duration(total)} of this device, shared among the jobs that run at once, if every arm's step takes "
        "as long as this one, no pair stops early and every rematch is needed. The start of each run is not counted"
    )
    return Check("projected contest", "info", detail, {"seconds": total})


def check_fixed_batch(info: ModelInfo, learner: Learner, collector: Collector, stage: Stage, checks: Checklist) -> None:
    def sample(size: int, tokens: int) -> list[Group]:
        shape = replace(stage, prompts=FIXED_PROMPTS, group_size=size, max_new_tokens=min(tokens, stage.max_new_tokens))
        return collector.collect(Rollout(shape, step=1, position=0)).groups

    def sample_again() -> list[Completion]:
        return [completion for group in sample(2, REFRESH_TOKENS) for completion in group.completions]

    config, new_tokens = collector.config, min(FIXED_TOKENS, stage.max_new_tokens)
    batch = freeze(sample(FIXED_SIZE, FIXED_TOKENS), config, info, new_tokens)
    save_batch(batch, Path(str(config.output_dir), "preflight"))
    checks.facts["fixture"] = {"folder": "preflight", "sha256": batch.sha256}
    detail = f"{FIXED_PROMPTS} problems × {FIXED_SIZE}, saved in preflight/ with sha256 {batch.sha256[:16]}…"
    checks.add(Check("fixed batch", "info", detail, {"batch_sha256": batch_sha256(batch.completions)}))

    completions = parity.with_set_advantages(batch.completions)
    checks.add(*parity.check_fixed_batch(learner, completions))
    with checks.attempt("sampler refresh"):
        checks.add(*parity.check_moved(learner, completions, sample_again))
    with checks.attempt(DESCENT):  # The least certain completion has the most to learn.
        checks.add(check_descent(learner, max(completions, key=_uncertainty)))


def _uncertainty(completion: Completion) -> float:
    """Return the summed entropy, or estimate it from the tokens drawn if the sampler gives none."""
    if completion.sampler_entropy is None and completion.sampler_logp is not None:
        return -completion.sampler_logp.sum().item()
    return completion.sampler_entropy or 0.0


def check_step(learner: Learner, collector: Collector, stages: list[Stage], stage: Stage, checks: Checklist) -> float:
    """Make a whole step as the run would, on the first rollout with any signal, and return its seconds."""
    groups: list[Group] = []
    config, suffix, position, step = collector.config, _suffix(stage, stages), 0, stage.first_step
    while True:
        started = time.perf_counter()
        rollout = collector.collect(Rollout(stage, step, position))
        sampling = time.perf_counter() - started
        groups += rollout.groups
        position = rollout.position
        step += 1
        signal = not needs_group(learner.method) or any(map(data.has_signal, rollout.groups))
        if signal or len(groups) >= SIGNAL_GROUPS or position >= SIGNAL_GROUPS:
            break
    reward_signal, *others = data.check_groups(groups, suffix)
    if not needs_group(learner.method):
        why = "only the teacher gives signal" if config.ignores_rewards else "the method also learns from equal rewards"
        reward_signal = Check(reward_signal.name, "skip", f"does not apply: {why}")
    checks.add(reward_signal, *others)
    if collector.groups.episodes:
        checks.add(*data.check_episodes(groups, bool(config.rollout.tools), learner, suffix))
    minibatches = split_minibatches(rollout.groups, config.train.minibatches)
    with checks.attempt(name := ROUNDING + suffix):
        if len(minibatches) * config.train.epochs == 1:
            checks.add(Check(name, "skip", "does not apply: with one update a rollout, every ratio is 1"))
        else:
            checks.add(replace(check_rounding(learner, list(chain(*minibatches))), name=name))

    while True:
        scale = learner.stepper.scaler.get_scale()
        row = update(learner, replace(rollout, step=stage.first_step), stages, config)
        # An fp16 run skips its first updates while the loss scale comes down.
        settling = scale > 1 and row["nonfinite"] > 0 and not learner.stepper.failures
        if row["updates"] or not settling:
            break
    seconds = sampling + row["time/update"]
    detail = (
        f"{seconds:.1f} s for {stage.prompts} × {stage.group_size}: {sampling:.1f} s to sample and grade, "
        f"{row['time/update']:.1f} s for {row['updates']} updates"
    )
    good = (settling or not row["nonfinite"]) and (row["updates"] > 0 or not signal)
    remedy = "some were not finite; lower optim.lr" if row["nonfinite"] else "the method's loss has no gradient"
    checks.add(judge(f"training step{suffix}", good, detail, remedy, seconds=seconds, updates=row["updates"]))
    if "teacher_kl" in row:
        checks.add(parity.check_teacher(f"teacher{suffix}", row["teacher_kl"], learner))
    return seconds


def check_sft(runtime: Runtime, checks: Checklist) -> None:
    config, size, loaded = runtime.config, runtime.config.sft.batch_size, load_supervised_data(runtime)
    train, held_out, test, steps = loaded.train, loaded.held_out, loaded.test, loaded.facts["steps"]
    choose_metric(config, rewarded=loaded.evaluator.rewarded if loaded.evaluator else ())
    count, what = len(train.ids), f"are cut at sft.max_length={config.sft.max_length}"
    checks.add(Check("reward and sampler", "skip", "do not apply: supervised tuning samples and grades nothing"))
    checks.add(data.check_share("examples cut", train.cut, max(count, train.cut), what, data.CUT_OFF, "raise it"))
    checks.add(cost.check_disk(config, runtime.model.info, runtime.model.hardware.optimizer, steps))

    learner, _ = load_learner(runtime, CrossEntropy())
    batch = [replace(example) for example in take(train.completions, 0, size, config.seed)]
    checks.facts["fixture"] = {"batch_sha256": batch_sha256(batch)}
    with checks.attempt("fast against plain"):
        checks.add(parity.check_paths(learner, CrossEntropy(), batch))
    with checks.attempt(DESCENT):
        checks.add(check_descent(learner, max(batch, key=lambda example: example.trained_tokens)))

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
