"""Build a run's parts, and hand each its own sections of the config. No part holds a `Setup`."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from evaluation.metrics.embedding import Embedder
from rewards import Grader, RewardMix
from rewards.errors import UserError
from trainer.collect.episodes import Episodes, Limits
from trainer.collect.evaluator import Evaluator
from trainer.collect.groups import GroupSampler, Reader
from trainer.collect.held_out_reward import HeldOutReward
from trainer.collect.rollout import Collector
from trainer.collect.teacher_kl import HeldOutKL
from trainer.config import AdapterConfig, Config, ModelConfig, SourceConfig
from trainer.contest.holdout import hold_out
from trainer.data import load_problems
from trainer.data.curriculum import Phase, plan_phases
from trainer.data.generated import like_training
from trainer.data.prompts import Prompter
from trainer.data.sources import Records
from trainer.data.tasks import encode_tasks
from trainer.data.turns import TurnWriter
from trainer.data.verifying import check_rewards, submit
from trainer.envs.calls import choose_syntax
from trainer.envs.session import World
from trainer.learn.batching import batch_sha256
from trainer.learn.earlier import carries_changes
from trainer.learn.passes import Passes, default_tokens
from trainer.learn.stepper import OptimStepper
from trainer.learn.teacher import Teacher
from trainer.learn.update import Learner
from trainer.methods.build import method_name, reads_teacher
from trainer.methods.protocol import Method
from trainer.model import ModelInfo, export_model, load_model
from trainer.model.policy import Policy
from trainer.model.templates import rules_of
from trainer.runs.beginning import settle_model
from trainer.runs.checkpoint import trained_weights
from trainer.runs.edits import hash_code
from trainer.runs.evaluations import Evaluate, Evaluations
from trainer.runs.folder import RunFolder
from trainer.runs.kept_models import KeptModels, choose_metric
from trainer.runs.lifecycle import hold
from trainer.runs.objects import NO_OBJECTS, Objects
from trainer.runs.publish import check_push, push_model
from trainer.runs.record import describe_run
from trainer.runs.run import RunManager
from trainer.runs.runtime import choose_runtime, vllm_obstacle
from trainer.runs.saving import Checkpointer
from trainer.runs.stopping import Stopper
from trainer.runs.teacher import plan_teacher
from trainer.runs.tracking import Tracker
from trainer.runs.user_code import UserCode, load_in_time, load_rewards, load_tools_and_env
from trainer.sampler import FastSampler, PlainSampler, Sampler
from trainer.sampler.vllm.start import NotStarted, start_vllm
from trainer.system.ranks import Ranks
from trainer.types import Problem
from trainer.unread import why_unread

log = logging.getLogger(__name__)


class Setup:
    """Only the `load_` methods read weights, so a command can find bad input before it calls them."""

    def __init__(self, config: Config, objects: Objects = NO_OBJECTS) -> None:
        transformers.utils.logging.disable_progress_bar()
        if config.adapter.name != "qlora":  # peft imports bitsandbytes, which then warns about its 4-bit kernels
            logging.getLogger("bitsandbytes.backends").setLevel(logging.ERROR)
        self.config, self.objects = config, objects
        world = load_tools_and_env(config, objects.world, objects)
        self.ranks = Ranks(config.hardware)
        config.output_dir = self.ranks.gather(config.output_dir)[0]  # a fresh folder's name holds rank 0's clock
        self.runtime = runtime = choose_runtime(config, self.ranks)
        self.info, self.hardware = runtime.info, runtime.hardware
        self.fast, self.sampler_name = runtime.fast, runtime.sampler
        settle_model(self.info, config.output_dir, self.ranks)
        self.teacher_plan = plan_teacher(config, runtime) if config.teacher.name and reads_teacher(config) else None
        if self.teacher_plan:
            self.info = self.teacher_plan.for_student(self.info)
        if world and world.tools:
            self.info = replace(self.info, tools=world.tools.schemas)
        samples = config.command != "sft" or config.sft.evaluate
        self.episodes = self._episodes(world) if world and samples else None
        self._engines = ExitStack()
        self._run: RunManager | None = None
        self._user_code = UserCode(self.ranks)  # the run gives it its watchdog
        self._sets: dict[str, list[Problem]] = {}  # the problems read so far, by their section
        self.rewarded: set[str] = set()  # the labels of the eval sets that are measured by their reward

    def _episodes(self, world: World) -> Episodes:
        config, info = self.config, self.info
        writer = TurnWriter(Prompter(config.prompt, info.tokenizer, tools=info.tools))
        writer.check("tool" if world.tools else "user")
        syntax = choose_syntax(writer) if world.tools else None
        of_stages = (stage.max_prompt_tokens or 0 for stage in config.curriculum.stages)
        longest = max(config.prompt.max_tokens, config.eval.prompt_limit(config.prompt), *of_stages)
        limits = Limits(config.rollout.max_turns, config.rollout.tool_workers, longest, info.max_positions)
        rewarded = config.command in ("sft", "evaluate") or "rewards.environment" in config.reward.functions
        return Episodes(world, writer, syntax, limits, rewarded)

    def close(self) -> None:
        """Stop vLLM, of which a process can hold one engine."""
        self._engines.close()

    def load_learner(self, method: Method, temperature: float, dropout: bool = False) -> tuple[Learner, Sampler]:
        config = self.config
        if config.adapter.name != "none" and config.adapter.dropout and not dropout:
            log.warning("adapter.dropout=%g is off in RL, where it would corrupt the ratios", config.adapter.dropout)
        torch.manual_seed(config.seed)  # LoRA starts from the same factors on every rank
        policy = Policy(self._load(config.adapter, trainable=True), self.hardware, self.fast, temperature, dropout)
        # A built-in sampler may copy the model before it is sharded. vLLM comes last, to see what memory is left.
        own_copy = self.ranks.sharded and (config.command != "sft" or config.sft.evaluate)
        builtin = self.sampler_for(policy, own_copy) if self.sampler_name == "builtin" else None
        if self.ranks.sharded:
            self.ranks.shard(policy)
        reference = None
        if config.kl.beta and config.adapter.name == "none" and not carries_changes(policy):
            # The policy starts from fp32 weights, so a rounded reference would have a KL from it at the first step.
            reference = Policy(self._load(config.adapter, False, torch.float32), self.hardware, self.fast, temperature)
        learner = build_learner(policy, method, config, self.ranks, reference, self.load_teacher())
        return learner, builtin or self.sampler_for(policy, own_copy)

    def load_teacher(self) -> Teacher | None:
        if self.teacher_plan is None:
            return None
        policy = self.teacher_plan.load()
        return Teacher(policy, _passes(policy, self.config, self.ranks))

    def load_frozen(self, temperature: float = 1.0) -> Policy:
        adapter = self.config.adapter if self.config.adapter.name == "qlora" else AdapterConfig()
        return Policy(self._load(adapter, trainable=False), self.hardware, self.fast, temperature)

    def _load(self, adapter: AdapterConfig, trainable: bool, dtype: torch.dtype | None = None) -> Any:
        hardware = self.hardware
        # Only a resumed run comes here unchecked. A finished one loads nothing, and so needs no vLLM.
        if self.sampler_name == "vllm" and (reason := vllm_obstacle(self.config, self.ranks, self.info, hardware)):
            raise UserError(
                f"{self.config.output_dir} began with rollout.sampler=vllm, and a run keeps its sampler, but {reason}, "
                "or set another output_dir"
            )
        log.info("Loading %s on %s in %s", self.config.model.name, hardware.name, hardware.precision)
        return load_model(
            self.config.model,
            adapter,
            frozen_dtype=dtype or hardware.dtype,
            device=hardware.device,
            trainable=trainable,
        )

    def sampler_for(self, policy: Policy, own_copy: bool = False) -> Sampler:
        if self.sampler_name == "vllm":
            try:
                return start_vllm(self.config, policy, self.info, self.ranks, self._engines)
            except NotStarted as error:
                if not self.runtime.sampler_may_change:
                    raise
                log.warning("This run goes on with the built-in sampler and not vLLM: %s", str(error))
            self._give_up_vllm()
            if own_copy and not policy.fast:  # The policy is sharded by now, and so cannot be copied.
                whole = Policy(self._load(self.config.adapter, trainable=True), self.hardware, fast=False)
                sampler = PlainSampler(whole, self.config.hardware, own_copy)
                sampler.source = policy.base
                return sampler
        if policy.fast:
            return FastSampler(policy, self.config.hardware)
        return PlainSampler(policy, self.config.hardware, own_copy)

    def _give_up_vllm(self) -> None:
        """Name the built-in sampler in the run's record, which is written only after the weights have loaded."""
        gc.collect()  # This frees what the engine took before it failed.
        self.sampler_name = self.runtime.sampler = "builtin"
        if self._run:
            self._run.folder.record["run"].update(self.describe())
            if self._run.tracker:
                self._run.tracker.update_record()

    def grader(self) -> Grader:
        reward = self.config.reward
        return Grader(reward.answer, reward.workers, reward.timeout, self.objects.verifiers)

    def group_sampler(self, sampler: Sampler, grader: Grader, prompter: Prompter) -> GroupSampler:
        reader = Reader(self.info, self.config.rollout.stop + prompter.stop_strings)
        return GroupSampler(sampler, grader, reader, ranks=self.ranks, episodes=self.episodes)

    def collector(
        self,
        method: Method,
        mix: RewardMix,
        groups: GroupSampler,
        interrupted: Callable[[], bool] = lambda: False,
        user_code: UserCode | None = None,
    ) -> Collector:
        rollout, reward, seed = self.config.rollout, self.config.reward, self.config.seed
        return Collector(rollout, reward, self.ranks, method, mix, groups, interrupted, user_code, seed=seed)

    def phases(self) -> tuple[list[Phase], Prompter]:
        phases, prompter = plan_phases(self.config, self.info, self.objects.data)
        self._sets["data"] = [task.problem for phase in phases for task in phase.tasks]
        self._try_verifiers([phase.tasks[0].problem for phase in phases])
        return phases, prompter

    def problems(self, source: SourceConfig, key: str, records: Records | None = None) -> list[Problem]:
        """Of an evaluation set."""
        problems = load_problems(like_training(source, self.config.data), key, records, self.config.reward)
        check_rewards(problems[0], self.config.reward, key)
        self._try_verifiers(problems[:1])
        self._sets[key] = problems
        return problems

    def _try_verifiers(self, problems: list[Problem]) -> None:
        """On an empty completion, which any model may write, to find a wrong path or column before weights load."""
        with self.grader() as grader:
            for problem in problems:
                load_in_time(self.config, submit(grader, "", problem).result)

    def evaluator(self, prompter: Prompter) -> Evaluator:
        """That of the first eval set, which holds the others'."""
        config, evaluators = self.config, []
        embedder = cache(partial(Embedder, device=str(self.hardware.device)))
        for label, settings in config.eval.every_set().items():
            further = label in config.eval.sets
            key = f"eval.sets.{label}" if further else "eval"
            records = self.objects.eval_sets.get(label) if further else self.objects.eval_data
            problems = self.problems(settings, key, records)
            longest = settings.prompt_limit(config.prompt)
            tasks = encode_tasks(problems, prompter, self.info, longest, settings.max_new_tokens, key)
            reward, stop = config.reward, config.rollout.stop
            one = Evaluator(
                tasks, settings, config.prompt, reward.answer, stop, config.seed, self.ranks, label, reward=reward
            )
            if self.episodes:
                one.episodes = {name: getattr(config.rollout, name) for name in ("tools", "env", "max_turns")}
            if problems[0].verifier is None:
                one.rewarder = self._rewarder()
                self.rewarded.add(label)
            elif settings.similarity == "embedding":
                one.embedder = embedder(settings.embedder)
            evaluators.append(one)
        if config.command in ("evaluate", "sft") and not self.rewarded and not why_unread(config, "reward.functions"):
            log.warning("reward.functions has no effect: the eval set has answers; eval.verifier=none measures rewards")
        evaluators[0].others = evaluators[1:]
        return evaluators[0]

    def _rewarder(self) -> HeldOutReward:
        config = self.config
        steps = config.train.steps or sum(stage.steps or 0 for stage in config.curriculum.stages) or 1
        mix = load_rewards(config, self.objects.rewards)
        return HeldOutReward(mix, config.reward, config.rollout.stop, steps, self._user_code)

    def hold_out(self, phases: list[Phase], prompter: Prompter, tests: Evaluator) -> tuple[list[Phase], Evaluator]:
        """The phases without `train.holdout` problems, and an evaluator of those in place of the eval sets."""
        config = self.config
        phases, problems = hold_out(phases, config.train.holdout or 0, tests.all_tasks, bool(config.rollout.env))
        tasks = encode_tasks(
            problems, prompter, self.info, config.prompt.max_tokens, config.eval.max_new_tokens, "eval"
        )
        graded = {problem.verifier is not None for problem in problems}  # as the training data is, not the eval set
        if len(graded) > 1:
            raise UserError("train.holdout needs a verifier in every stage or in none; set reward.verifier")
        rewarder, self.rewarded = (None, set()) if True in graded else (self._rewarder(), {tests.label})
        return phases, replace(tests, tasks=tasks, label="validation", others=[], rewarder=rewarder)

    def evaluation(
        self, evaluator: Evaluator, groups: GroupSampler, teacher: Teacher | None, interrupted: Callable[[], bool]
    ) -> Evaluate:
        """What fills an evaluation's folder. With a teacher, it measures the KL to the teacher too."""
        evaluate = partial(evaluator, groups=groups, interrupted=interrupted)
        if teacher is None:
            return evaluate
        new_tokens, seed = self.config.eval.max_new_tokens, self.config.seed
        return HeldOutKL(teacher, groups, evaluator.tasks, new_tokens, seed, interrupted).before(evaluate)

    @contextmanager
    def open_run(self, steps: int, **facts: Any) -> Iterator[RunManager]:
        """`facts` about the data go into the run's record, and guard a resume."""
        self._run = run = self.run_manager(steps, facts)
        with hold(run, partial(self.tracker, run.folder), self.close, self.objects.owns_process):
            yield run

    def run_manager(self, steps: int, facts: dict[str, Any]) -> RunManager:
        config, ranks = self.config, self.ranks
        hashes = hash_code(config, self.objects, self._sets)
        folder = RunFolder(config, {**self.describe(), "steps": steps, **facts, "hashes": hashes})
        stopper = Stopper(config.train)
        self._user_code.watchdog = stopper.watchdog
        nothing_held_out = facts.get("eval_sha256", "").startswith(batch_sha256([]))
        best_by = choose_metric(config, held_out=not nothing_held_out, rewarded=self.rewarded)
        kept_models = KeptModels(folder.path, config.checkpoint.models == "best", best_by) if best_by else None
        return RunManager(
            folder=folder,
            steps=steps,
            seed=config.seed,
            log_every=config.train.log_every,
            ranks=ranks,
            stopper=stopper,
            user_code=self._user_code,
            checkpoints=Checkpointer(
                folder.path / "checkpoints", config.checkpoint, ranks, stopper, config.train.max_nonfinite
            ),
            evaluations=Evaluations(folder.path / "eval", config.eval.every, ranks, kept_models, config.train.baseline),
            export=partial(_export, ranks, self.info, config.model, config.adapter),
            push=partial(push_model, config) if config.hub.repo and steps else None,
            on_step=self.objects.on_step,
        )

    def tracker(self, folder: RunFolder) -> Tracker:
        """The logins of the Hub and of wandb are checked here, which a finished run never needs."""
        check_push(self.config)
        return Tracker(self.config, folder.record, folder.path)

    def describe(self) -> dict[str, Any]:
        """What really runs, for the run's record."""
        method = "sft" if self.config.command == "sft" else method_name(self.config, self.objects.method)
        teacher = {"teacher": self.teacher_plan.describe()} if self.teacher_plan else {}
        prompts = {"prompts": asdict(rules_of(self.info.tokenizer))}
        return describe_run(self.config, self.runtime, method) | teacher | prompts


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
        _passes(policy, config, ranks),
        OptimStepper(policy, config.optim, config.train.max_nonfinite),
        max_new_tokens=config.rollout.max_new_tokens,
        beta=config.kl.beta,
        reference=reference,
        supervised=config.command == "sft",
        teacher=teacher,
    )


def _passes(policy: Policy, config: Config, ranks: Ranks) -> Passes:
    tokens = config.train.micro_batch_tokens or default_tokens(policy, config.hardware.pass_tokens, ranks.sharded)
    return Passes(ranks, tokens)


def _export(
    ranks: Ranks, info: ModelInfo, source: ModelConfig, adapter: AdapterConfig, model: torch.nn.Module, folder: Path
) -> None:
    """Every rank helps to gather the weights, and rank 0 writes them."""
    weights = trained_weights(model, ranks.main)
    ranks.on_main(lambda: export_model(model, info, source, adapter, weights, folder))
