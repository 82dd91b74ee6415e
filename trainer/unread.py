"""The keys that a config leaves unread, so that a user who sets one is told. A test holds `RULES` to what runs read."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path

from rewards.verifiers import CORRECTNESS, NONE
from trainer.config import Config, EvalConfig, SFTConfig
from trainer.keys import IN_MEMORY
from trainer.methods.build import ignores_rewards, reads_teacher

log = logging.getLogger(__name__)

# An evaluation reads these too.
SAMPLING = "rollout.stop reward.answer reward.verifier reward.former_verifiers reward.workers reward.timeout"
REWARDS = "reward.* !reward.answer !reward.verifier !reward.former_verifiers !reward.workers !reward.timeout"
SAMPLER = "hardware.sample_rows hardware.cache_gb hardware.cuda_graphs"
SHAPE = "rollout.prompts rollout.group_size rollout.max_new_tokens"
GENERATORS = ("countdown", "reasoning_gym")
INHERITED = ("eval.top_p", "eval.threshold", "eval.embedder")
TURNS = "rollout.max_turns rollout.tool_timeout rollout.tool_workers"
NOT_EPISODES = " ".join(f"!{key}" for key in f"rollout.tools rollout.env {TURNS}".split())
WORD_PROBLEMS = ("arithmetic", "calculator")
SELF = "not read by command={command}"


def _is(*commands: str) -> Callable[[Config], bool]:
    return lambda config: config.command in commands


def _evaluates(config: Config) -> bool:
    return bool(config.eval.name or config.eval.path) and (config.command != "sft" or config.sft.evaluate)


def _may_measure_reward(config: Config) -> bool:
    """Whether an eval set may have no verifier. If none is named, that depends on its columns."""

    def may_lack(one: EvalConfig) -> bool:
        if named := one.verifier or (None if one.name in GENERATORS else config.reward.verifier):
            return named == NONE
        graded = one.name in GENERATORS or (one.name in (*WORD_PROBLEMS, Config().eval.name) and not one.path)
        return not graded and not set(CORRECTNESS) & set(config.reward.functions)

    return _evaluates(config) and any(map(may_lack, config.eval.every_set().values()))


def _sets_have_verifiers(config: Config) -> bool:
    """Whether every set that the command grades has a verifier of its own."""
    sets = [
        vars(one) for one in config.eval.every_set().values() if _evaluates(config) and config.command != "diagnose"
    ]
    if config.command in ("train", "diagnose") or config.prompt.shots:
        for own in [stage.data for stage in config.curriculum.stages] or [{}]:
            sets.append(own if "name" in own else vars(config.data) | own)
    return not config.reward.former_verifiers and all(one.get("verifier") or one["name"] in GENERATORS for one in sets)


def _every_stage(name: str) -> Callable[[Config], bool]:
    return lambda c: bool(c.curriculum.stages) and all(getattr(stage, name) for stage in c.curriculum.stages)


def _only_file(config: Config) -> bool:
    others = config.sft.test_split or any({"name", "path"} & set(stage.data) for stage in config.curriculum.stages)
    return bool(config.data.path) and not others


def _stages_name_all_data(config: Config) -> bool:
    stages = config.curriculum.stages
    return bool(stages) and all(stage.data.get("name") or stage.data.get("path") for stage in stages)


def _no_stage_reads(*names: str) -> Callable[[Config], bool]:
    def holds(config: Config) -> bool:
        stages = config.curriculum.stages
        return bool(stages) and not {config.data.name, *(stage.data.get("name") for stage in stages)} & set(names)

    return holds


def _one_table(path: str | None) -> bool:
    """A folder may hold several splits, and a workbook several sheets."""
    return path is not None and not Path(path).is_dir() and ".xlsx" not in path.lower()


def _shares_generator(config: Config) -> bool:
    return config.data.name in GENERATORS and any(
        one.name == config.data.name for one in config.eval.every_set().values()
    )


def _generator_rules(key: str, applies: Callable[[Config], bool]) -> list[tuple[Callable[[Config], object], str, str]]:
    def unless(*names: str) -> Callable[[Config], bool]:
        return lambda c: applies(c) and (bool(getattr(c, key).path) or getattr(c, key).name not in names)

    return [
        (unless(*GENERATORS), f"{key}.args {key}.size", "only countdown and reasoning_gym are generated"),
        (unless("reasoning_gym"), f"{key}.task", "only reasoning_gym has tasks"),
        (lambda c: applies(c) and not unless(*GENERATORS)(c), f"{key}.subset", "a generated set has no subsets"),
    ]


# When, which keys (a ! spares one), and why. The first rule that holds for a key gives its reason.
RULES: list[tuple[Callable[[Config], object], str, str]] = [
    (_is("evaluate"), "diagnose.checkpoint", "to evaluate a checkpoint, name it in model.name"),
    (_is("train", "sft"), "diagnose.checkpoint", "to start from a checkpoint, name it in model.name"),
    (_is("train", "evaluate", "sft"), "diagnose.*", SELF),
    (_is("train", "evaluate", "diagnose"), "sft.*", SELF),
    (
        lambda c: c.command == "evaluate" and not c.prompt.shots and str(c.data.name).startswith(IN_MEMORY),
        "data.name",
        "an evaluation takes its problems from eval_data=",
    ),
    (
        lambda c: c.command == "evaluate" and not c.prompt.shots and not _shares_generator(c),
        "data.name data.task data.args",
        "command=evaluate takes its problems from eval.path or eval.name",
    ),
    (
        lambda c: c.command == "evaluate" and not c.prompt.shots,
        "data.* curriculum.* !data.name !data.task !data.args",
        "command=evaluate takes its problems from eval.path or eval.name",
    ),
    (
        lambda c: c.command == "evaluate" and c.adapter.name != "qlora",
        "adapter.*",
        "command=evaluate adds no adapter; name a trained one in model.name",
    ),
    (lambda c: c.command in ("evaluate", "sft") and not _may_measure_reward(c), REWARDS, SELF),
    (
        _is("evaluate"),
        f"""{NOT_EPISODES} method.* optim.* kl.* checkpoint.* eval.every curriculum.stop_after adapter.* !adapter.name
        train.* !train.deadline !train.accept_edits !train.keep_shared rollout.* !rollout.stop !rollout.sampler
        hardware.optimizer hardware.gradient_checkpointing hardware.strategy
        !train.micro_batch_tokens""",
        SELF,
    ),
    (lambda c: c.command == "evaluate" and not c.prompt.shots, "train.keep_shared", SELF),
    (lambda c: c.command == "evaluate" and not c.teacher.name, "train.micro_batch_tokens hardware.pass_tokens", SELF),
    (
        _is("sft"),
        f"""{NOT_EPISODES}
        method.* kl.* curriculum.* train.minibatches rollout.* !rollout.stop""",
        SELF,
    ),
    (
        lambda c: c.command == "sft" and not _evaluates(c),
        f"eval.* !eval.every prompt.max_tokens {SAMPLING} {SAMPLER} rollout.env {TURNS}",
        "command=sft samples only to measure Pass@k; name a set with eval= or eval.path, or set sft.evaluate=true",
    ),
    (lambda c: c.command == "sft" and c.train.steps, "train.epochs", "train.steps takes its place"),
    (lambda c: c.sft.test_path, "sft.test_split", "sft.test_path takes its place"),
    (
        _is("diagnose"),
        """eval.* checkpoint.* wandb.* train.steps train.log_every curriculum.stop_after adapter.merge kl.target
        kl.gain""",
        SELF,
    ),
    (
        lambda c: c.command == "diagnose" and c.diagnose.batch,
        f"""data.* curriculum.* prompt.* reward.* {SHAPE} {SAMPLER} rollout.stop rollout.resample rollout.sampler
        rollout.top_p rollout.top_k""",
        "diagnose.batch was sampled and graded already",
    ),
    (
        lambda c: c.command == "train" and not _evaluates(c),
        "eval.* !eval.name !eval.path",
        "no eval set is named",
    ),
    (lambda c: c.reward.verifier and c.reward.former_verifiers, "data.verifier eval.verifier", "reward.verifier wins"),
    (_sets_have_verifiers, "reward.verifier", "each set has its own verifier; set data.verifier or eval.verifier"),
    (lambda c: c.command == "sft" and not c.prompt.shots, "data.verifier", "command=sft grades only its eval set"),
    *_generator_rules("data", lambda c: not c.curriculum.stages),
    (_no_stage_reads(*GENERATORS), "data.args data.size", "only countdown and reasoning_gym are generated"),
    (_no_stage_reads("reasoning_gym"), "data.task", "only reasoning_gym has tasks"),
    *_generator_rules("eval", lambda c: True),
    (lambda c: c.eval.path and c.eval.name not in GENERATORS, "eval.name", "eval.path takes the place of a Hub set"),
    (lambda c: _one_table(c.eval.path), "eval.subset eval.split", "eval.path takes the place of a Hub set"),
    (_stages_name_all_data, "data.name", "every stage of the curriculum names its own data"),
    (lambda c: _only_file(c) and c.data.name not in GENERATORS, "data.name", "data.path takes the place of a Hub set"),
    (
        lambda c: _only_file(c) and _one_table(c.data.path),
        "data.subset data.split",
        "data.path takes the place of a Hub set",
    ),
    (lambda c: c.data.name in WORD_PROBLEMS and not c.curriculum.stages, "data.subset", "this set has no subsets"),
    (lambda c: c.eval.name in WORD_PROBLEMS, "eval.subset", "this set has no subsets"),
    (lambda c: c.eval.temperature == 0, "eval.top_p", "eval.temperature=0 is greedy"),
    (lambda c: c.eval.similarity == "exact", "eval.threshold", "eval.similarity=exact has no threshold"),
    (lambda c: c.eval.similarity != "embedding", "eval.embedder", "only eval.similarity=embedding uses it"),
    (lambda c: not c.eval.sets, "eval.label", "there is only one eval set"),
    (lambda c: c.prompt.style != "few_shot", "prompt.shots", "only prompt=few_shot shows worked examples"),
    (lambda c: not c.rollout.tools and not c.rollout.env, TURNS, "there is no rollout.tools or rollout.env"),
    (lambda c: c.adapter.name == "none", "adapter.*", "there is no adapter; add adapter=lora"),
    (lambda c: c.optim.name == "dimuon", "optim.eps hardware.optimizer", "optim=dimuon uses no AdamW"),
    (lambda c: c.kl.target is None, "kl.gain", "without kl.target, kl.beta is fixed"),
    *(
        (_every_stage(key.partition(".")[2]), key, "every stage of the curriculum sets its own")
        for key in SHAPE.split()
    ),
    (lambda c: c.checkpoint.models == "last", "checkpoint.best_by", "checkpoint.models=last picks no model"),
    (
        lambda c: c.checkpoint.models == "none",
        "checkpoint.best_by adapter.merge",
        "no model is written",
    ),
    (lambda c: not c.rollout.stop and not c.model.stop_tokens, "reward.keep_stop", "rollout.stop is empty"),
    (lambda c: not c.hub.repo, "hub.private", "without hub.repo nothing is pushed"),
    (lambda c: c.wandb.mode == "disabled", "wandb.project wandb.group", "wandb.mode is disabled"),
    (lambda c: c.train.micro_batch_tokens, "hardware.pass_tokens", "train.micro_batch_tokens takes its place"),
    (lambda c: c.hardware.device == "cpu", "hardware.cuda_graphs", "hardware.device is cpu"),
    (lambda c: not c.model.fast, "hardware.native hardware.pass_tokens hardware.compile", "model.fast is false"),
    (lambda c: c.hardware.kernels in ("torch", "triton"), "hardware.native", "hardware.kernels names the back end"),
    (lambda c: Path(c.model.name).is_dir(), "model.revision", "model.name is a folder"),
    (_is("train", "evaluate", "sft", "diagnose"), "contest.*", SELF),
    (_is("sft", "diagnose"), "train.stop_after train.holdout", SELF),
    (_is("diagnose"), "train.baseline train.accept_edits train.keep_shared", SELF),
    (lambda c: c.command == "train" and not _evaluates(c), "train.baseline train.keep_shared", "no eval set is named"),
    (_is("evaluate", "sft"), "reward.shuffle", SELF),
    (ignores_rewards, "reward.shuffle", "method.reward_weight is 0"),
    (_is("sft"), "teacher.*", SELF),
    (lambda c: not reads_teacher(c), "teacher.*", "the method has no use for a teacher; add method=distill"),
    (lambda c: not c.teacher.name, "teacher.revision", "teacher.name is null"),
    (lambda c: Path(str(c.teacher.name)).is_dir(), "teacher.revision", "teacher.name is a folder"),
]


def why_unread(config: Config, key: str) -> str | None:
    """Why `key` changes nothing under this config, or None if it is read."""
    if config.command == "contest" or (config.command == "preflight" and key.startswith("contest.")):
        return _why_unread_in_contest(config, key)
    if config.command == "preflight":  # it stands for the run that it checks, which only the data may reveal
        known = ["train"] if config.curriculum.stages else ["sft"] if config.sft != SFTConfig() else ["train", "sft"]
        reasons = [why_unread(replace(config, command=command), key) for command in known]
        return reasons[0] if all(reasons) else None
    key = re.sub(r"(?<=\.args)\..*", "", key)  # a task's arguments are read together
    if key.startswith("eval.sets.") and key.count(".") > 2 and not why_unread(config, "eval.sets"):
        _, _, label, name = key.split(".", 3)
        return why_unread(replace(config, eval=config.eval.every_set().get(label, config.eval)), f"eval.{name}")
    if key in INHERITED and config.eval.sets:  # a further set may read what the first does not
        heirs = [
            one for label, one in config.eval.every_set().items() if key[5:] not in config.eval.sets.get(label, ())
        ]
        reasons = [why_unread(replace(config, eval=replace(one, sets={})), key) for one in heirs]
        return reasons[0] if all(reasons) else None
    for holds, patterns, reason in RULES:
        named = [word for word in patterns.split() if fnmatchcase(key, word)]
        if named and f"!{key}" not in patterns.split() and holds(config):
            return reason.format(command=config.command)
    return None


def _why_unread_in_contest(config: Config, key: str) -> str | None:
    contest = config.contest
    replaced = {"method._target_": "contest.methods names the methods", "checkpoint.final": "a contest keeps none"}
    replaced["train.baseline"] = "a contest evaluates the starting model once a seed"
    if not contest.keep_models:
        replaced |= dict.fromkeys(("checkpoint.models", "checkpoint.best_by"), "contest.keep_models is false")
    if contest.lrs:
        replaced["optim.lr"] = "contest.lrs takes its place"
    if contest.updates:
        replaced |= dict.fromkeys(("train.minibatches", "train.epochs"), "contest.updates takes its place")
    if key in replaced or key.startswith("contest."):
        return replaced.get(key)
    # An arm may choose any method, or add what makes a key count, such as an adapter.
    arms_own = {"method", "teacher", *re.findall(r"\s(\w+)[.=]", "|".join(contest.methods))}
    return None if key.partition(".")[0] in arms_own else why_unread(replace(config, command="train"), key)


def warn_of_unread(jobs: Sequence[tuple[Config, Mapping[str, str]]], is_sweep: bool = False) -> None:
    """One warning for each reason. With each config come the keys that the user set, each as the user wrote it."""
    counts: Counter[tuple[str, str]] = Counter()
    for config, given in jobs:
        for key, written in given.items():
            alone = key.startswith("sweep.") and not is_sweep
            reason = "there is no sweep; add -m" if alone else why_unread(config, key)
            if reason and not _is_off(config, key):
                counts[written, reason] += 1
    names = defaultdict(list)
    for (written, reason), count in counts.items():
        names[reason, count].append(written)
    for (reason, count), keys in names.items():
        share = f" in {count} of {len(jobs)} jobs" if count < len(jobs) else ""
        log.warning("%s %s no effect%s: %s", ", ".join(keys), "has" if len(keys) == 1 else "have", share, reason)


def _is_off(config: Config, key: str) -> bool:
    """Whether the key only turns off what is off by default, as `eval=none` and `kl.beta=0` do."""
    section, _, name = key.partition(".")
    if section == "method":
        return False
    values = getattr(config, section)
    value, default = (asdict(one).get(name, key) for one in (values, type(values)()))
    return value == default and (not value or value == "none")
