"""The config's keys, types and defaults. `conf/` holds the choices, and `trainer.checks` says what is allowed.

The comment beside a field is its description in docs/config.md, which `make docs` rewrites.

The default run is Qwen2.5-Math-1.5B on MATH train, scored on MATH-500. It follows two published recipes:
github.com/sail-sg/understand-r1-zero (arXiv 2503.20783) for the rollout, the lengths, a constant rate and no KL
penalty, and run_qwen2.5-math-7b_grpo.sh in github.com/TianHongZXY/RLVR-Decomposed for four updates a rollout.
"""

import re
from dataclasses import dataclass, field, fields
from pathlib import PurePath
from typing import Any

MATHS_SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."
RIVALS = ("quatro", "gspo", "dppo", "grpo")


@dataclass
class ModelConfig:
    name: str = "Qwen/Qwen2.5-Math-1.5B"  # a Hub id, a folder, an adapter or a run's checkpoint
    revision: str | None = None  # a branch, tag or commit on the Hub
    stop_tokens: list[str] = field(default_factory=list)  # single tokens, beside the model's own
    fast: bool = True  # false takes the plain transformers path
    chat_template: str | None = None  # a Jinja file, or `chatml_tools`, in place of the model's own


@dataclass
class HardwareConfig:
    device: str = "auto"  # where to run
    precision: str = "auto"  # the compute type; trained weights stay fp32
    attention: str = "auto"  # the attention kernel
    optimizer: str = "auto"  # AdamW's kernel
    gradient_checkpointing: bool = False  # saves memory; updates take about a third longer
    strategy: str = "ddp"  # how ranks share the model
    sample_rows: int = 512  # the most completions decoded at once
    cache_gb: float | None = None  # the KV cache; null is 80% of a GPU's free memory, or 2 on a CPU
    cuda_graphs: bool = True  # replay decode steps as CUDA graphs
    compile: bool = False  # compile the torch back end; needs a C++ compiler, and its gain is unmeasured
    native: bool = True  # false keeps `kernels=auto` from taking `cpu`
    kernels: str = "auto"  # the fast path's back end
    pass_tokens: int | None = None  # the fast path's default for `train.micro_batch_tokens`, unless sharded


@dataclass
class SourceConfig:
    """Where problems come from: `path` if it is set, else the Hub set `name`."""

    name: str | None = None  # a Hub set, `arithmetic`, `countdown` or `reasoning_gym`
    subset: str | None = None  # its subset
    split: str = "train"  # its split
    path: str | None = None  # a local file, folder or pattern, in place of `name`
    limit: int | None = None  # keep the first rows, before any filter or hold-out
    problem_column: str | None = None  # names the column, if its name is unusual
    answer_column: str | None = None  # names the column, if its name is unusual
    skip_invalid: bool = field(default=False, kw_only=True)  # skip and count rows with no problem or answer
    unique: bool = field(default=False, kw_only=True)  # keep only the first row of a repeated problem
    verifier: str | None = field(default=None, kw_only=True)  # what is correct in this set, before `reward.verifier`
    mend_backslashes: bool = field(default=True, kw_only=True)  # restore LaTeX that was once read as an escape
    task: str | None = field(default=None, kw_only=True)  # which task of `reasoning_gym`
    args: dict[str, Any] = field(default_factory=dict, kw_only=True)  # the arguments of that task, or of `countdown`
    size: int | None = field(default=None, kw_only=True)  # problems to generate; null is 5,000 to train or 200 to test


@dataclass
class DataConfig(SourceConfig):
    filter: dict[str, list[Any]] = field(default_factory=dict)  # column → values to keep; 3 also keeps `Level 3`


@dataclass
class EvalConfig(SourceConfig):
    """Evaluation is off when both `name` and `path` are null."""

    split: str = "test"  # its split
    samples: int = 16  # samples a problem, and so the largest k
    every: int | None = None  # steps between whole evaluations; null draws a small curve instead, and 0 none
    max_new_tokens: int = 3000  # unless you set it, it is at least the longest limit in training
    temperature: float = 0.6  # 0 is greedy
    top_p: float = 0.95  # nucleus sampling
    similarity: str = "counts"  # how UCC tells solutions apart
    threshold: float = 0.9  # solutions this similar count as one
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"  # for `similarity=embedding`: a Hub id or a folder
    label: str | None = None  # what results call this set beside others; null takes it from `path` or `name`
    sets: dict[str, dict[str, Any]] = field(default_factory=dict)  # further sets by label, each with keys of `eval`
    max_prompt_tokens: int | None = None  # lets this set's prompts be longer than `prompt.max_tokens`

    def prompt_limit(self, prompt: "PromptConfig") -> int:
        return max(prompt.max_tokens, self.max_prompt_tokens or 0)

    def every_set(self) -> dict[str, "EvalConfig"]:
        """By label, this one first. The others share its settings and its `limit`, unless they have their own."""
        first = re.sub(r"[^\w-]+", "_", PurePath(self.path or str(self.name)).name.split(".")[0]).strip("_")
        unshared = {item.name for item in fields(SourceConfig)} - {"limit", "mend_backslashes"} | {"label", "sets"}
        shared = {name: value for name, value in vars(self).items() if name not in unshared}
        others = {label: EvalConfig(**shared | own) for label, own in self.sets.items()}
        return {self.label or first or "eval": self} | others


@dataclass
class PromptConfig:
    style: str = "chat"  # set by `prompt=`
    system: str | None = None  # the system prompt; null adds no system turn
    thinking: bool = False  # turns on thinking, in templates that have it
    max_tokens: int = 1024  # a longer prompt is skipped in training, and an error in evaluation
    shots: int = 0  # worked examples, for `few_shot`


@dataclass
class OptimConfig:
    name: str = "adamw"  # set by `optim=`
    lr: float = 1e-6  # the peak learning rate; its [default](optimisers.md) follows `optim`, `adapter` and `command`
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])  # AdamW's; Dimuon uses the first
    eps: float = 1e-8  # AdamW's
    weight_decay: float = 0.0  # decoupled; spares biases and norm gains
    max_grad_norm: float | None = 1.0  # null or 0 turns clipping off
    schedule: str = "constant"  # the shape of the learning rate
    warmup: float = 0.0  # below 1, a share of the first stage; from 1, steps


@dataclass
class AdapterConfig:
    name: str = "none"  # set by `adapter=`
    rank: int = 16  # LoRA's rank
    alpha: float = 32.0  # LoRA's scale is alpha / rank
    dropout: float = 0.0  # LoRA's dropout, in SFT only
    targets: list[str] | None = None  # endings of layer names; null is attention and the MLP
    merge: bool = True  # false exports the adapter without merged weights


@dataclass
class Stage:
    """A stretch of the run. A null key keeps the run's own value."""

    steps: int = 0
    data: dict[str, Any] = field(default_factory=dict)  # keys of `data` to replace
    filter: dict[str, list[Any]] = field(default_factory=dict)
    prompts: int | None = None
    group_size: int | None = None
    max_new_tokens: int | None = None
    max_prompt_tokens: int | None = None


@dataclass
class CurriculumConfig:
    stages: list[Stage] = field(default_factory=list)  # each has `steps` and its own settings
    stop_after: int | None = None  # stop after this stage, counted from 1


@dataclass
class RolloutConfig:
    prompts: int = 128  # prompts a step, over all ranks
    group_size: int = 8  # completions a prompt
    max_new_tokens: int = 3000  # with the prompt, it must fit the model's positions
    temperature: float = 1.0  # used in sampling and in the loss
    top_p: float = 1.0  # below 1, biases the gradient
    top_k: int = 0  # above 0, biases the gradient
    stop: list[str] = field(default_factory=list)  # texts that end a completion
    resample: int = 0  # dynamic sampling: the most extra rounds drawn to replace constant groups
    mask_truncated: bool = False  # cut-off completions carry no loss; their rewards still count
    sampler: str = "auto"  # what samples, in training and evaluation
    tools: list[str] = field(default_factory=list)  # dotted paths of functions that the model may call
    env: str | None = None  # the dotted path of a class with `reset` and `step`
    max_turns: int = 8  # the model's turns in an episode
    tool_timeout: float = 30.0  # seconds for a tool call, a `reset` or a `step`
    tool_workers: int = 64  # episodes that are answered at once, each in a thread


@dataclass
class TrainConfig:
    steps: int | None = None  # null is the curriculum's total, else one pass over the data
    epochs: int = 1  # passes over each rollout, or over SFT's data
    minibatches: int | None = None  # updates an epoch; null is 4, or one a prompt if fewer
    micro_batch_tokens: int | None = None  # tokens a pass; null is `hardware.pass_tokens`, else 4,096 on a GPU
    max_seconds: float | None = None  # a limit on training time, in this invocation
    deadline: float | None = None  # Unix time by which the run must have evaluated, saved and ended
    max_nonfinite: int = 3  # non-finite updates in a row that stop the run
    log_every: int = 1  # steps between logs to the console and wandb; `metrics.jsonl` gets every step
    stop_after: int | None = None  # evaluate and stop after this step; the schedule is still that of `steps`
    holdout: int | None = None  # evaluate on this many problems kept out of training, in place of the eval sets
    baseline: bool = True  # false skips the evaluation before the first step
    accept_edits: bool = False  # resume although your code, or a column that it reads, has changed
    keep_shared: bool = False  # true also trains on the problems that an eval set has


@dataclass
class RewardConfig:
    answer: str = "marked"  # where a completion's answer is
    functions: list[str] = field(default_factory=lambda: ["rewards.correctness"])  # dotted paths of functions
    weights: list[float] | None = None  # one a function; null is all 1
    clamp: list[float] | None = None  # `[low, high]` for the total
    workers: int = 2  # grading processes
    timeout: float = 5.0  # CPU seconds for one verdict
    keep_stop: bool = False  # reward functions see the stop string that ended a completion
    keep_opening: bool = False  # reward functions see an opening from the prompt, such as `<think>`
    verifier: str | None = None  # what is correct where a set has no verifier: a dotted path, `maths` or `none`
    shuffle: bool = field(default=False, kw_only=True)  # deal each group's rewards out at random, as a control
    # In the release that began such a run, a verifier's `gold` was also the answer cell as it was written.
    former_verifiers: bool = field(default=False, kw_only=True)  # an older run keeps its rules for verifiers


@dataclass
class KLConfig:
    beta: float = 0.0  # the KL penalty; at 0 no reference model is loaded
    target: float | None = None  # β adapts to reach this KL
    gain: float = 0.1  # how fast β adapts


@dataclass
class TeacherConfig:
    name: str | None = None  # scores the samples of `method=distill`; anything that `model.name` takes
    revision: str | None = None  # a branch, tag or commit on the Hub


@dataclass
class SFTConfig:
    batch_size: int = 32  # examples an update
    holdout: int | None = None  # validation examples; null is a tenth, at most 500
    max_length: int = 2048  # longer examples are cut, and counted
    split_seed: int = 1234  # chooses the hold-out
    test_split: str | None = None  # a Hub split, scored once at the end
    test_path: str | None = None  # a local file in its place
    evaluate: bool = False  # also measure Pass@k; naming an evaluation set turns this on


@dataclass
class DiagnoseConfig:
    batch: str | None = None  # an earlier study's folder, whose batch is replayed
    checkpoint: str | None = None  # a `checkpoints/step-N` folder to take the weights from


@dataclass
class CheckpointConfig:
    every: int = 50  # steps between checkpoints; 0 leaves those by time, at a stop and at the end
    keep: int = 2  # how many to keep
    final: bool = True  # false saves none at the end or at `train.stop_after`, so the run cannot go on
    models: str = "last"  # which evaluations keep their model; `none` writes no `model/` at all
    best_by: str | None = None  # a metric, such as `mean.Pass@1`; null is Pass@1, or NLL in SFT
    minutes: float | None = None  # the most training that a crash may cost; null is 10, and 0 turns this off


@dataclass
class WandbConfig:
    mode: str | None = None  # null is `WANDB_MODE`, else online when logged in
    project: str | None = None  # null is `WANDB_PROJECT`, else `tether`
    group: str | None = None  # a sweep sets its folder's name


@dataclass
class SweepConfig:
    parallel: int = 1  # jobs at once, one to a GPU
    objective: str | None = None  # the metric that a job returns to a sweeper such as Optuna


@dataclass
class ContestConfig:
    methods: list[str] = field(default_factory=lambda: list(RIVALS))  # each a `method=` choice and its overrides
    lrs: list[float] | None = None  # the learning rates to try; null is `optim.lr` times 0.1, 0.3, 1, 3 and 10
    updates: list[int] | None = None  # updates a rollout; each method is an arm at each. Null leaves `train.*` alone
    seeds: Any = 5  # the reported seeds: a list, or how many from `seed` on
    budget: float = 4.0  # the steps that each arm may spend on tuning, in whole runs
    widen: int = 1  # how many learning rates may be added beyond an edge of the grid
    tuning_seeds: int = 1  # seeds that each trial is averaged over
    holdout: int = 128  # validation problems, kept out of the training data while tuning
    holdout_samples: int | None = None  # samples of each; null is `eval.samples`
    metric: str = "Pass@1"  # chooses the settings and decides the verdicts
    control: bool = True  # also train the best arm with shuffled rewards
    stress: float | None = None  # also train each arm at this multiple of the highest rate that it or a rival chose
    keep_models: bool = False  # true keeps the `model/` of each final run
    dry_run: bool = False  # check the design, say its cost, and stop


@dataclass
class HubConfig:
    repo: str | None = None  # push the finished model here
    private: bool = True  # a new repository is private


# The default choices of four groups, as their files in conf/ have them. A test keeps the two equal.
def _quatro() -> dict[str, Any]:
    arguments = {"delta": 0.001, "min_advantage": -5.0, "stabiliser": True, "ratio": "sum"}
    return {"_target_": "trainer.methods.Quatro", **arguments}


def _math() -> DataConfig:
    return DataConfig(name="DigitalLearningGmbH/MATH-lighteval")


def _math500() -> EvalConfig:
    return EvalConfig(name="HuggingFaceH4/MATH-500")


def _chat() -> PromptConfig:
    return PromptConfig(system=MATHS_SYSTEM)


class _OpenKeys:
    """`runs/defaults.py` notes here which keys nobody has chosen. A slot keeps that out of records and of `vars`."""

    __slots__ = ("_open",)


@dataclass
class Config(_OpenKeys):
    command: str = "train"  # what to run
    seed: int = 0  # every random draw derives from it
    output_dir: str | None = None  # the run's folder; null is a fresh `outputs/DATE/TIME`
    model: ModelConfig = field(default_factory=ModelConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    method: dict[str, Any] = field(default_factory=_quatro)  # the class and its arguments, set by `method=`
    data: DataConfig = field(default_factory=_math)
    eval: EvalConfig = field(default_factory=_math500)
    prompt: PromptConfig = field(default_factory=_chat)
    optim: OptimConfig = field(default_factory=OptimConfig)
    adapter: AdapterConfig = field(default_factory=AdapterConfig)
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    kl: KLConfig = field(default_factory=KLConfig)
    sft: SFTConfig = field(default_factory=SFTConfig)
    diagnose: DiagnoseConfig = field(default_factory=DiagnoseConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    sweep: SweepConfig = field(default_factory=SweepConfig)
    hub: HubConfig = field(default_factory=HubConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig, kw_only=True)
    contest: ContestConfig = field(default_factory=ContestConfig, kw_only=True)
