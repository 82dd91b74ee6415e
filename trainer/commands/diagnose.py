"""Sample one batch, replay it for epochs × minibatches, and see which tokens each trust region removes."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rewards.errors import UserError
from trainer.collect.advantages import assign_advantages
from trainer.collect.build import build_group_sampler, build_rewarder, build_selection, try_verifiers
from trainer.collect.rollout import Collector, Rollout
from trainer.config import Config
from trainer.data.curriculum import plan_stages
from trainer.diagnose.frozen import SUPPORT, FrozenBatch, check_replay, freeze, load_batch, save_batch
from trainer.diagnose.observer import Observer
from trainer.diagnose.page import write_diagnosis_page
from trainer.diagnose.record import Record, is_done, open_record, refuse_several_ranks
from trainer.diagnose.rules import RULES, Rules, drift, update_arrays
from trainer.errors import Interrupted
from trainer.learn.batching import split_minibatches
from trainer.learn.build import load_learner
from trainer.learn.update import Learner
from trainer.methods import Method
from trainer.methods.guarded import GuardedMethod, guarded, load_method
from trainer.model.collate import collate
from trainer.optim import learning_rate
from trainer.runs.beginning import plan_runtime
from trainer.runs.checkpoint import Progress, Weights, damage, load_checkpoint, write_checkpoint
from trainer.runs.saving import stateful_parts
from trainer.runtime import Runtime
from trainer.sampler import Sampler
from trainer.system.process import leave
from trainer.types import Batch, Completion, Scores

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    refuse_several_ranks("diagnose")
    # All that can be wrong with the input is found before any weights load.
    method, runtime = load_method(config), plan_runtime(config)
    stopper = runtime.stopper  # Here `train.max_seconds` also counts the loading and the sampling.

    def must_stop() -> bool:
        return stopper.interrupted() or stopper.out_of_time()

    if is_done(config, runtime.describe()):
        log.info("%s is finished, and is left as it is", config.output_dir)
        return
    if hooks := [name for name in ("group_advantages", "prepare_rollout") if hasattr(method, name)]:
        raise UserError(
            f"command=diagnose compares trust regions on advantages that follow from the rewards alone, but method "
            f"{type(method).__name__} has {hooks[0]}(); choose another method"
        )
    rules = Rules(method, kl_penalty=bool(config.kl.beta))
    own = guarded(method, runtime.user_code)

    def look(scores: Scores, batch: Batch) -> dict[str, torch.Tensor]:
        call = partial(rules.look, scores, batch)
        return own.in_micro_batch("removed", call) if isinstance(own, GuardedMethod) else call()

    observer = Observer(own, look, SUPPORT, must_stop)
    get_batch = saved_batch(runtime, method) if config.diagnose.batch else fresh_batch(runtime, observer)
    checkpoint = Path(config.diagnose.checkpoint) if config.diagnose.checkpoint else None
    if checkpoint and (fault := damage(checkpoint)):
        raise UserError(f"diagnose.checkpoint={checkpoint}: {fault}; name a whole checkpoints/step-N folder")

    with open_record(config, runtime.describe(), stopper.training_since) as record, stopper, runtime.resources:
        runtime.user_code.abandon = partial(abandon, record)
        learner, sampler = load_learner(runtime, observer, config.rollout.temperature)
        if checkpoint:
            load_checkpoint(checkpoint, {"weights": Weights(learner.policy.model)})
        record.config["run"] |= runtime.describe()  # The sampler is known only once it has started.
        record.begin()
        batch, stopped, error = None, None, None
        try:
            batch = get_batch(sampler)
            save_batch(batch, record.path)
            replay(config, batch, learner, observer, rules, record)
        except Interrupted:
            limit = "train.max_seconds" if config.train.deadline is None else "train.max_seconds or train.deadline"
            stopped = "a signal arrived" if stopper.signalled_at else f"{limit} was reached"
            stopped += "" if batch else " before there was a batch"
        except UserError as caught:  # The updates that led to the error are worth a look.
            stopped, error = str(caught), caught

        if batch:
            parts = stateful_parts(learner, Progress(len(record.updates)))
            write_checkpoint(record.path / "checkpoints", {name: parts[name].state_dict() for name in parts}, keep=1)
        record.end(stopped)
        page = write_diagnosis_page(record, batch, runtime.model.info.tokenizer)
        log.info("The diagnosis is in %s", page)
        if error:
            raise error
        if stopped:
            log.warning("Stopped after %d updates: %s", len(record.updates), stopped)


def abandon(record: Record, _together: bool) -> None:
    try:
        record.end("a reward function or the method hung")
    finally:
        leave(0)


def saved_batch(runtime: Runtime, method: Method) -> Callable[[Sampler], FrozenBatch]:
    config = runtime.config
    batch = load_batch(Path(str(config.diagnose.batch)))
    check_replay(batch, config, runtime.model.info, method)
    return lambda _: batch


def fresh_batch(runtime: Runtime, observer: Observer) -> Callable[[Sampler], FrozenBatch]:
    """Load the data now, and return a function that samples what a training run's first step would."""
    config, info, rewarder = runtime.config, runtime.model.info, build_rewarder(runtime)
    (stage, *_), prompter = plan_stages(config, info)
    try_verifiers(runtime, [stage.tasks[0].problem])
    selection = build_selection(runtime, [task.problem for task in stage.tasks])

    def sample(sampler: Sampler) -> FrozenBatch:
        log.info("Sampling %d × %d completions", stage.prompts, stage.group_size)
        groups = build_group_sampler(runtime, sampler, prompter, observer.interrupted)
        rollout = Collector(config, observer, rewarder, groups, selection).collect(Rollout(stage, step=1, position=0))
        return freeze(rollout.groups, config, info, stage.max_new_tokens)

    return sample


def replay(
    config: Config, batch: FrozenBatch, learner: Learner, observer: Observer, rules: Rules, record: Record
) -> None:
    numbers = {completion: number for number, completion in enumerate(batch.completions)}
    reward_metrics = assign_advantages(batch.groups, observer.method, config.rollout.mask_truncated)
    minibatches = split_minibatches(batch.groups, config.train.minibatches)
    hashes = [batch.sha256_of(minibatch) for minibatch in minibatches]
    record.results["sha256"] = batch.sha256
    record.event("batch", sha256=batch.sha256, minibatch_sha256=hashes, source=config.diagnose.batch, **reward_metrics)
    if all(group.constant for group in batch.groups):
        log.warning("Every group has equal rewards, so no token can be removed; see reward.functions")

    sentinels = choose_sentinels(minibatches)
    initial = learner.log_probabilities(sentinels, exact=True)
    track(0, initial, initial, numbers, record)
    for minibatch in minibatches[1:]:  # `learn` would do this in one go, and never look at the clock.
        if observer.interrupted():
            raise Interrupted
        learner.earlier.keep_old([completion for completion in minibatch if completion.trained_tokens])

    count = len(minibatches) * config.train.epochs
    rates = [learning_rate(config.optim, 1, update, count, 1, 1) for update in range(count)]
    learner.max_new_tokens = batch.drawn["max_new_tokens"]
    outcomes = learner.learn(minibatches * config.train.epochs, rates)
    for update in checked_updates(batch, count, observer.interrupted):
        started, scale = time.perf_counter(), learner.stepper.scaler.get_scale()
        epoch, index = divmod(update - 1, len(minibatches))
        outcome = next(outcomes)
        seen = observer.take(sum(map(len, outcome.logp.values())))
        if seen:
            seen["gradient"] /= scale
        arrays = update_arrays(seen, list(outcome.logp), numbers)
        entry = {
            "update": update,
            "epoch": epoch + 1,
            "minibatch": index + 1,
            "lr": rates[update - 1],
            "sha256": batch.sha256,
            "minibatch_sha256": hashes[index],
            "seconds": time.perf_counter() - started,
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "stepped": outcome.stepped,
            **rules.metrics(arrays),
        }
        record.add_update(entry, arrays)
        report(record.updates[-1], count)
        if update.bit_count() == 1 or update == count:  # This is true at updates 1, 2, 4, 8 and so on.
            track(update, learner.log_probabilities(sentinels, exact=True), initial, numbers, record)


def checked_updates(batch: FrozenBatch, count: int, interrupted: Callable[[], bool]) -> Iterator[int]:
    """Yield each update's number, if there is time for it and the batch is still as it was frozen."""
    advantages = [completion.advantage for completion in batch.completions]
    for update in range(1, count + 1):
        if interrupted():
            raise Interrupted
        if batch.changed() or advantages != [completion.advantage for completion in batch.completions]:
            raise UserError(f"the batch fails its sha256 before update {update}; a method must not write to it")
        yield update


def choose_sentinels(minibatches: list[list[Completion]]) -> list[Completion]:
    """Choose one completion to follow in each minibatch: by turns, that with the highest and the lowest advantage."""
    return [
        max(minibatch, key=lambda c: (c.trained_tokens > 0, c.advantage * (-1) ** index))
        for index, minibatch in enumerate(minibatches)
    ]


def track(
    update: int,
    now: dict[Completion, torch.Tensor],
    initial: dict[Completion, torch.Tensor],
    numbers: dict[Completion, int],
    record: Record,
) -> None:
    sampled = collate(list(now), torch.device("cpu"))
    sampler_logps = sampled.sampler_logp.split(sampled.lengths.tolist())
    rows = [
        {
            "minibatch": index + 1,
            "completion": numbers[sentinel],
            "advantage": sentinel.advantage,
            "sampler": drift(now[sentinel], logq),
            "initial": drift(now[sentinel], initial[sentinel]),
        }
        for index, (sentinel, logq) in enumerate(zip(now, sampler_logps, strict=True))
    ]
    logps = {"logp": torch.cat([*now.values()]), "initial_logp": torch.cat([*initial.values()])}
    record.add_sentinels(update, rows, update_arrays({**logps, "sampler_logp": sampled.sampler_logp}, [*now], numbers))


def report(entry: dict[str, Any], count: int) -> None:
    removed = "  ".join(f"{label} {sum(entry['removed'][name].values())}" for name, label in RULES.items())
    eligible = entry["tokens"]["positive"] + entry["tokens"]["negative"]
    log.info("Update %d/%d, tokens removed of %d:  %s", entry["update"], count, eligible, removed)
    for name, check in entry["autograd"].items():
        if leaks := check["removed_with_gradient"]:
            raise UserError(
                f"update {entry['update']}: {leaks} tokens that {RULES.get(name, 'the method')} removes have a "
                "gradient; its removed() and its loss() disagree"
            )
