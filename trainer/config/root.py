"""The whole config: its sections, the commands that read each, and the rules that belong to no one section.

The default run is Qwen2.5-Math-1.5B on MATH train, scored on MATH-500. It follows two published recipes:
github.com/sail-sg/understand-r1-zero (arXiv 2503.20783) for the rollout, the lengths, a constant rate and no KL
penalty, and run_qwen2.5-math-7b_grpo.sh in github.com/TianHongZXY/RLVR-Decomposed for four updates per rollout.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from trainer import methods
from trainer.config.commands import (
    CheckpointConfig,
    ContestConfig,
    DiagnoseConfig,
    HubConfig,
    SFTConfig,
    SweepConfig,
    TrackConfig,
    WandbConfig,
)
from trainer.config.data import (
    MATH_500,
    CurriculumConfig,
    DataConfig,
    EvalConfig,
    PromptConfig,
    unread_in_data,
    unread_in_eval,
)
from trainer.config.endpoint import IN_ENDPOINT, IN_JUDGE, SERVED, EndpointConfig, JudgeConfig
from trainer.config.facts import INCIDENTAL, RESUME, SEEDS, Section, key, only, section, when
from trainer.config.model import AdapterConfig, HardwareConfig, ModelConfig, TeacherConfig
from trainer.config.ranges import Seed
from trainer.config.reading import (
    NO_ROLLOUTS,
    NO_SAMPLING,
    NO_STEPS,
    NO_TRAINING,
    NOT_IN_DIAGNOSIS,
    NOT_IN_SFT,
    REPLAYED,
)
from trainer.config.reward import RewardConfig
from trainer.config.rollout import RL_COMMANDS, RolloutConfig
from trainer.config.text import suggest
from trainer.config.training import KLConfig, OptimConfig, SelectorConfig, TrainConfig
from trainer.methods.build import check_groups
from trainer.methods.protocol import check_draws

COMMANDS = ("train", "evaluate", "sft", "diagnose", "preflight", "contest")
MATHS_SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."
QUATRO = {
    "_target_": "trainer.methods.Quatro",
    "delta": 0.001,
    "min_advantage": -5.0,
    "stabiliser": True,
    "ratio": "sum",
}

NO_NEW_ADAPTER = when(
    lambda config: config.command == "evaluate" and config.adapter.name != "qlora",
    "command=evaluate adds no adapter; name a trained one in model.name",
)
NO_ADAPTER = when(lambda config: config.adapter.name == "none", "there is no adapter; add adapter=lora")
NO_TEACHING = when(lambda config: not config.reads_teacher, "the method has no use for a teacher; add method=distill")


class _HasHistory:
    """`runs/defaults.py` notes here who chose each key. A slot keeps that out of records, `vars` and `==`."""

    __slots__ = ("history",)
    history: Any


@dataclass
class Config(Section, _HasHistory):
    """Every key of a run. Building or changing one checks nothing; `check_config` does, before each run."""

    command: str = key("train", "The command to run", choices=COMMANDS, may_differ=SEEDS)
    seed: Seed = key(0, "The seed from which every random draw derives", may_differ=SEEDS)
    output_dir: str | None = key(None, "The run's folder; null is a fresh `outputs/DATE/TIME`", may_differ=INCIDENTAL)
    model: ModelConfig = section(ModelConfig())
    hardware: HardwareConfig = section(HardwareConfig(), unread=[SERVED], may_differ=RESUME)
    # `method`, `data`, `eval` and `prompt` hold the default presets of conf/config.yaml. A test keeps the two equal.
    method: dict[str, Any] = key(
        QUATRO, "The method's class and its arguments, which `method=` sets", unread=[NO_ROLLOUTS]
    )
    data: DataConfig = section(DataConfig("DigitalLearningGmbH/MATH-lighteval"), unread=[unread_in_data, REPLAYED])
    eval: EvalConfig = section(EvalConfig(MATH_500), unread=[NOT_IN_DIAGNOSIS, unread_in_eval])
    prompt: PromptConfig = section(PromptConfig(system=MATHS_SYSTEM), unread=[REPLAYED])
    optim: OptimConfig = section(OptimConfig(), unread=[NO_TRAINING])
    adapter: AdapterConfig = section(AdapterConfig(), unread=[NO_NEW_ADAPTER, NO_ADAPTER])
    curriculum: CurriculumConfig = section(CurriculumConfig(), unread=[unread_in_data, NOT_IN_SFT, REPLAYED])
    rollout: RolloutConfig = section(RolloutConfig())
    selector: SelectorConfig = section(SelectorConfig(), unread=[NO_ROLLOUTS, REPLAYED])
    train: TrainConfig = section(TrainConfig())
    reward: RewardConfig = section(RewardConfig(), unread=[NO_SAMPLING, REPLAYED])
    judge: JudgeConfig = section(JudgeConfig(), unread=[NO_SAMPLING, REPLAYED, *IN_JUDGE])
    endpoint: EndpointConfig = section(EndpointConfig(), unread=IN_ENDPOINT)
    kl: KLConfig = section(KLConfig(), unread=[NO_ROLLOUTS])
    sft: SFTConfig = section(SFTConfig(), unread=[only("sft")])
    diagnose: DiagnoseConfig = section(DiagnoseConfig(), may_differ=RESUME)
    checkpoint: CheckpointConfig = section(CheckpointConfig(), unread=[NO_STEPS], may_differ=INCIDENTAL)
    wandb: WandbConfig = section(WandbConfig(), unread=[NOT_IN_DIAGNOSIS], may_differ=INCIDENTAL)
    track: TrackConfig = section(TrackConfig(), unread=[NOT_IN_DIAGNOSIS], may_differ=INCIDENTAL)
    sweep: SweepConfig = section(SweepConfig(), may_differ=INCIDENTAL)
    hub: HubConfig = section(HubConfig(), may_differ=INCIDENTAL)
    teacher: TeacherConfig = section(TeacherConfig(), unread=[NOT_IN_SFT, NO_TEACHING], may_differ=RESUME)
    contest: ContestConfig = section(ContestConfig(), unread=[only("contest")], may_differ=INCIDENTAL)

    @property
    def evaluates(self) -> bool:
        """Whether the command samples an evaluation set."""
        return bool(self.eval.name or self.eval.path) and (self.command != "sft" or self.sft.evaluate)

    @property
    def distils(self) -> bool:
        return self.method.get("_target_") in ("trainer.methods.Distill", "trainer.methods.distill.Distill")

    @property
    def ignores_rewards(self) -> bool:
        return self.distils and not self.method.get("reward_weight")

    @property
    def reads_teacher(self) -> bool:
        """Whether the command has a use for `teacher.name`. A user's own method is assumed to have one."""
        if self.command in ("evaluate", "sft"):
            return self.command == "evaluate"
        return self.distils or not str(self.method.get("_target_")).startswith("trainer.methods.")

    def faults(self, config: "Config") -> Iterator[str]:
        """A built-in method checks its own arguments here. A user's may import torch, so it waits for the run."""
        arguments = dict(self.method)
        module, _, name = str(arguments.pop("_target_", "")).rpartition(".")
        if not module:
            yield "method._target_ must name the method's class, as in my_method.MyMethod or my_method.py:MyMethod"
        if self.command in RL_COMMANDS and self.distils and not self.teacher.name:
            yield "method=distill needs a teacher; set teacher.name to a model with the same tokenizer as model.name"
        if module != methods.__name__:
            return
        if not is_dataclass(kind := getattr(methods, name, None)):
            yield f"method._target_: {module} has no method {name}{suggest(name, methods.__all__)}"
            return
        known = [item.name for item in fields(kind)]
        for unknown in sorted(arguments.keys() - set(known)):
            yield f"unknown key method.{unknown}: {name} has {', '.join(known)}"
        method = getattr(methods, name)(**arguments)
        if self.command in RL_COMMANDS:
            check_draws(method, self.rollout.top_p, self.rollout.top_k)
            check_groups(method, self)

    def lacks(self) -> Iterator[str]:
        """Name what is missing, and could still be given in Python as `data=`, `eval_data=` or `env=`."""
        if self.eval.name is None and self.eval.path is None:
            if self.command == "evaluate":
                yield "command=evaluate needs problems, but eval=none; choose an eval set or set eval.path"
            if self.command == "sft" and self.sft.evaluate:
                yield "sft.evaluate=true needs problems, but eval=none; choose an eval set or set eval.path"
            if self.command == "train" and self.train.holdout:
                yield "train.holdout evaluates with the settings of an eval set, but eval=none; choose one"
        if self.command != "evaluate" and self.data.name is None and self.data.path is None:
            yield "there is nothing to train on; set data.name or data.path"
        if "rewards.environment" in self.reward.functions and not self.rollout.env:
            yield "reward.functions has rewards.environment, but there is no environment; name one in rollout.env"
