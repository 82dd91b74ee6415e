"""Every rule about a config that can be judged without torch, so that a mistake costs a second and no GPU time."""

import re
from collections.abc import Iterator
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import get_args, get_origin, get_type_hints

from evaluation.files.runs import MEAN, flatten
from evaluation.files.shards import matches
from rewards.errors import UserError
from trainer import methods
from trainer.config import Config, DataConfig, EvalConfig
from trainer.keys import CHATML_TOOLS, INPUT_KEY, suggest
from trainer.methods.build import distils, ignores_rewards
from trainer.methods.protocol import check_draws
from trainer.values import DIMUON_NEEDS_LORA, PAGED_CANNOT_SHARD, check_value

RL_COMMANDS = ("train", "diagnose", "preflight")
MODEL_KEYS = ("model.name", "teacher.name", ".embedder")  # each holds a Hub id or a folder


def check_config(config: Config, awaits_objects: bool = False) -> None:
    """Raise UserError for the first fault. Each check may rely on those before it.

    With `awaits_objects`, a Python call may still bring what the config lacks, and checks it again then.
    """
    for fault in eval_set_faults(config.eval):
        raise UserError(fault)
    for key, value in flatten(asdict(config), deep=True).items():
        if value is not None:
            check_value(key, value)
    for check in (_stages, _sources, _rollouts, _episodes, _method, _rewards, _hardware):
        for fault in check(config):
            raise UserError(fault)
    for fault in () if awaits_objects else _lacking(config):
        raise UserError(fault)


def input_paths(config: Config) -> dict[str, Path]:
    """The local files and folders that a config names, by key."""
    values = flatten(asdict(config), deep=True)
    paths = {key: Path(value) for key, value in values.items() if INPUT_KEY.fullmatch(key) and value}
    if config.model.chat_template == CHATML_TOOLS:
        del paths["model.chat_template"]
    return {key: path for key, path in paths.items() if not (key.endswith(MODEL_KEYS) and is_hub_id(values[key]))}


def check_files(config: Config) -> None:
    for key, path in input_paths(config).items():
        wants_folder = key.startswith("diagnose") or key.endswith(MODEL_KEYS)
        if not (path.exists() if wants_folder else matches(path)):
            raise UserError(f"{key}: there is no {'folder' if wants_folder else 'file'} {path}")
        if wants_folder and not path.is_dir():
            raise UserError(f"{key}: {path} is a file; name a folder")


def is_hub_id(name: str) -> bool:
    return not Path(name).is_dir() and bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name))


def _stages(config: Config) -> Iterator[str]:
    stages, stop_after, steps = config.curriculum.stages, config.curriculum.stop_after, config.train.steps
    if stop_after is not None and stop_after > len(stages):
        yield f"curriculum.stop_after={stop_after}, but the curriculum has {len(stages)} stages"
    if stages and config.command == "sft":
        yield "a curriculum is for RL; add curriculum=none to command=sft"
    total = sum(stage.steps for stage in stages)
    if stages and steps not in (None, total):
        yield (
            f"train.steps={steps}, but the curriculum's stages add up to {total}; "
            "set train.steps=null and change curriculum.stages.0.steps and so on, or use curriculum=none"
        )
    defaults = asdict(DataConfig(limit=1, size=1))
    kinds = {name: str if default is None else type(default) for name, default in defaults.items()}
    for index, stage in enumerate(stages):
        for name, value in stage.data.items():
            key = f"curriculum.stages.{index}.data.{name}"
            if name not in kinds:
                yield f"unknown key {key}{suggest(name, kinds)} (a stage's data has {', '.join(kinds)})"
            if value is not None and (type(value) is not kinds[name] or (type(value) is int and value < 1)):
                yield f"{key} must be what data.{name} can be, not {value!r}"


def eval_set_faults(first: EvalConfig) -> Iterator[str]:
    """The keys of further sets have no schema, so they are held to that of `eval` here."""
    hints = {name: hint for name, hint in get_type_hints(EvalConfig).items() if name not in ("every", "label", "sets")}
    for label, own in first.sets.items():
        for name, value in own.items():
            key = f"eval.sets.{label}.{name}"
            if name not in hints:
                yield f"unknown key {key}{suggest(name, hints)} (a further set has {', '.join(hints)})"
            kinds = get_args(hints[name]) if isinstance(hints[name], UnionType) else (hints[name],)
            if not any(
                type(value) is (get_origin(kind) or kind) or (type(value), kind) == (int, float) for kind in kinds
            ):
                yield f"{key} must be what eval.{name} can be, not {value!r}"
        if not (own.get("name") or own.get("path")):
            yield f"eval.sets.{label} names no problems; set its path or name, or list a preset, as in eval=[a,b]"
    if not first.sets:
        return
    if not (first.name or first.path):
        yield "eval.sets go beside a first set, and there is none; set eval= or eval.path, or eval.sets={}"
    labels = [next(iter(first.every_set())), *first.sets]
    for label in labels:  # each names a folder, and is one part of a dotted key
        if not re.fullmatch(r"\w[\w-]{0,63}", str(label)) or label == MEAN:
            yield f"an eval set cannot be called {label!r}; use up to 64 letters, digits, _ and -, and not {MEAN}"
        if [str(other).casefold() for other in labels].count(str(label).casefold()) > 1:
            yield f"two eval sets are called {label}; rename one of eval.sets, or the first with eval.label"


def _lacking(config: Config) -> Iterator[str]:
    """Name what is missing and could also be given in Python, as `data=`, `eval_data=` or `env=`."""
    data, command = config.data, config.command
    if config.eval.name is None and config.eval.path is None:
        if command == "evaluate":
            yield "command=evaluate needs problems, but eval=none; choose an eval set or set eval.path"
        if command == "sft" and config.sft.evaluate:
            yield "sft.evaluate=true needs problems, but eval=none; choose an eval set or set eval.path"
    if command != "evaluate" and data.name is None and data.path is None:
        yield "there is nothing to train on; set data.name or data.path"
    if config.train.holdout and command == "train" and config.eval.name is None and config.eval.path is None:
        yield "train.holdout evaluates with the settings of an eval set, but eval=none; choose one"
    if "rewards.environment" in config.reward.functions and not config.rollout.env:
        yield "reward.functions has rewards.environment, but there is no environment; name one in rollout.env"


def _sources(config: Config) -> Iterator[str]:
    data, command = config.data, config.command
    if command in ("train", "diagnose") and data.path is None and str(data.name).endswith("no_robots"):
        yield "data=no_robots has no answers to grade; use it with command=sft, or choose other data for RL"
    if config.hub.repo and config.checkpoint.models == "none":
        yield "hub.repo pushes model/, which checkpoint.models=none does not write; set it to last"
    if command == "sft" and config.kl.beta:
        yield "the KL penalty is for RL; add kl.beta=0 kl.target=null to command=sft"
    if config.hub.repo and command not in ("train", "sft"):
        yield f"command={command} makes no model to push; set hub.repo=null"


def _rollouts(config: Config) -> Iterator[str]:
    if config.command not in RL_COMMANDS:
        return
    minibatches = config.train.minibatches
    for index in range(len(config.curriculum.stages) or 1):
        size_key, group_size = _stage_value(config, index, "group_size")
        prompts_key, prompts = _stage_value(config, index, "prompts")
        if group_size < 2 and not ignores_rewards(config):
            yield f"{size_key}=1 leaves a completion nothing to be compared with; RL needs 2 or more"
        if minibatches is not None and minibatches > prompts:
            yield (
                f"train.minibatches={minibatches} is more than {prompts_key}={prompts}; "
                "a minibatch holds whole groups, so lower the first or raise the second"
            )
    if distils(config) and not config.teacher.name:
        yield "method=distill needs a teacher; set teacher.name to a model with the same tokenizer as model.name"
    if config.kl.target is not None and config.kl.beta == 0:
        yield "kl.target adapts kl.beta, which is 0; set a starting value such as kl.beta=0.04, or kl.target=null"


def _episodes(config: Config) -> Iterator[str]:
    rollout = config.rollout
    named = [("rollout.tools", path) for path in rollout.tools] + [("rollout.env", rollout.env)] * bool(rollout.env)
    for key, path in named:
        if "." not in str(path):
            yield f"{key}: {path} must be a dotted path, such as my_file.{path} or trainer.envs.calculator"
        if rollout.tools.count(str(path)) > 1:
            yield f"rollout.tools lists {path} twice; list it once"
        if config.prompt.style != "chat":
            yield f"{key} needs the turns of a chat, which prompt={config.prompt.style} cannot show; use prompt=chat"
        if config.command == "diagnose":
            yield f"command=diagnose freezes completions of one turn, and cannot take {key}; leave it out"


def _stage_value(config: Config, index: int, name: str) -> tuple[str, int]:
    """The key that sets `rollout.<name>` in a stage, and its value."""
    stages = config.curriculum.stages
    if stages and (own := getattr(stages[index], name)):
        return f"curriculum.stages.{index}.{name}", own
    return f"rollout.{name}", getattr(config.rollout, name)


def _method(config: Config) -> Iterator[str]:
    """Built-in methods check their own arguments. A user's may import torch, so it waits for the run."""
    arguments = dict(config.method)
    module, _, name = str(arguments.pop("_target_", "")).rpartition(".")
    if not module:
        yield "method._target_ must be the dotted path of the method's class, such as my_method.MyMethod"
    if module != methods.__name__:
        return
    if not is_dataclass(kind := getattr(methods, name, None)):
        yield f"method._target_: {module} has no method {name}{suggest(name, methods.__all__)}"
        return
    for key in sorted(arguments.keys() - {item.name for item in fields(kind)}):
        yield f"unknown key method.{key}: {name} has {', '.join(item.name for item in fields(kind))}"
    method, rollout = getattr(methods, name)(**arguments), config.rollout
    if config.command in RL_COMMANDS:
        check_draws(method, rollout.top_p, rollout.top_k)


def _rewards(config: Config) -> Iterator[str]:
    functions, weights = config.reward.functions, config.reward.weights
    if weights is not None and len(weights) != len(functions):
        yield f"reward.weights has {len(weights)} entries for {len(functions)} reward.functions; give one for each"
    for path in functions:
        if "." not in path:
            yield f"reward.functions: {path} must be a dotted path, such as my_rewards.{path}"


def _hardware(config: Config) -> Iterator[str]:
    hardware, optim, adapter = config.hardware, config.optim.name, config.adapter.name
    if hardware.attention.startswith("flash"):
        if hardware.device == "cpu":
            yield f"hardware.attention={hardware.attention} needs a GPU; set hardware.attention=sdpa"
        if hardware.precision == "fp32":
            yield f"hardware.attention={hardware.attention} takes only bf16 and fp16; with fp32 set it to sdpa"
    if hardware.kernels == "cpu" and not hardware.native:
        yield "hardware.native=false turns off what hardware.kernels=cpu asks for; leave one of them out"
    if config.command == "evaluate":
        return
    if optim == "dimuon" and adapter == "none":
        yield DIMUON_NEEDS_LORA
    if hardware.strategy == "fsdp2":
        if adapter == "qlora":
            yield "hardware.strategy=fsdp2 cannot shard the 4-bit weights of adapter=qlora; use adapter=lora or ddp"
        if hardware.optimizer == "paged_8bit":
            yield PAGED_CANNOT_SHARD
