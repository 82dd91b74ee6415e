"""The sections that say which problems are asked, and how: `data`, `eval`, `prompt` and `curriculum`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated, Any

from evaluation.files.runs import MEAN
from trainer.config.facts import INCIDENTAL, PER_LAUNCH, RESUME, SEEDS, Section, key, only, when
from trainer.config.ranges import Count, Name, Natural, NonNegative, Share, Verifier, must_be
from trainer.config.reading import NO_EVAL_SET, NO_SAMPLING, NO_STEPS

if TYPE_CHECKING:
    from trainer.config.root import Config

MATH_500 = "HuggingFaceH4/MATH-500"
GENERATORS = ("countdown", "reasoning_gym")
WORD_PROBLEMS = ("arithmetic", "calculator")
SEED_ROWS = "seeds"  # Each row of this set is only a seed, from which an environment makes the problem.
IN_MEMORY = "in-memory#"  # Rows that were given in Python are named by this and a hash.


def unread_in_data(config: "Config", name: str) -> str | None:
    """An evaluation reads `data` only for worked examples, or for the arguments of a generator that it shares."""
    data = config.data
    if config.command != "evaluate" or config.prompt.shots:
        return None
    if name == "data.name" and str(data.name).startswith(IN_MEMORY):
        return "an evaluation takes its problems from eval_data="
    is_shared = data.name in GENERATORS and any(one.name == data.name for one in config.eval.every_set().values())
    if is_shared and name in ("data.name", "data.task", "data.args"):
        return None
    return "command=evaluate takes its problems from eval.path or eval.name"


def unread_in_eval(config: "Config", name: str) -> str | None:
    if config.command == "sft":  # It measures its held-out loss every `eval.every` steps, even without sampling.
        return None if name == "eval.every" else NO_SAMPLING(config, name)
    return None if name in ("eval.name", "eval.path") else NO_EVAL_SET(config, name)


def _unread_in_source(config: "Config", name: str) -> str | None:
    """Say why a key that picks out problems, in `data` or `eval`, does not apply to the kind of set that is named."""
    section, _, leaf = name.partition(".")
    source = getattr(config, section)
    stages = [stage.data for stage in config.curriculum.stages] if section == "data" else []
    sets = {None if source.path and not stages else source.name, *(stage.get("name") for stage in stages)}
    if leaf == "size" and SEED_ROWS in sets:
        return None
    if leaf in ("args", "size") and not sets & set(GENERATORS):
        return "only countdown and reasoning_gym are generated"
    if leaf == "task" and "reasoning_gym" not in sets:
        return "only reasoning_gym has tasks"
    if leaf == "subset" and not stages and (sets & set(GENERATORS) or source.name in WORD_PROBLEMS):
        return "a generated set has no subsets"
    if leaf == "name" and stages and all(stage.get("name") or stage.get("path") for stage in stages):
        return "every stage of the curriculum names its own data"

    has_other_sets = any({"name", "path"} & stage.keys() for stage in stages)
    if not source.path or has_other_sets or (section == "data" and config.sft.test_split):
        return None
    has_splits = Path(source.path).is_dir() or ".xlsx" in source.path.lower()  # A workbook's sheets are its splits.
    if (leaf == "name" and source.name not in GENERATORS) or (leaf in ("subset", "split") and not has_splits):
        return f"{section}.path takes the place of a Hub set"
    return None


def _unread_verifier(config: "Config", name: str) -> str | None:
    if config.reward.verifier and config.reward.former_verifiers:
        return "reward.verifier wins"
    if name == "data.verifier" and config.command == "sft" and not config.prompt.shots:
        return "command=sft grades only its eval set"
    return None


BY_KIND = [_unread_in_source]
KEPT_VALUES = must_be("a list of the values to keep, such as [1,2]", lambda kept: isinstance(kept, list) and kept)
Filter = dict[str, Annotated[Any, KEPT_VALUES]]


@dataclass
class SourceConfig(Section):
    """These keys say where problems come from: from `path` if it is set, and else from the set called `name`."""

    name: Name | None = key(
        None, "A set on the Hub, or `arithmetic`, `countdown`, `reasoning_gym` or `seeds`", unread=BY_KIND
    )
    subset: str | None = key(None, "The subset of the named set", unread=BY_KIND)
    split: Name = key("train", "The split of the named set", unread=BY_KIND)
    # A resume compares the content of the files, so their path may change.
    path: Name | None = key(
        None, "A local file, folder or pattern to read in place of `name`", may_differ=RESUME, input="file"
    )
    limit: Count | None = key(None, "Keep only this many of the first rows, before any filter or hold-out")
    problem_column: Name | None = key(None, "The column that holds the problem, if its name is unusual")
    answer_column: Name | None = key(None, "The column that holds the answer, if its name is unusual")
    skip_invalid: bool = key(False, "Skip and count the rows that lack a problem or an answer")
    unique: bool = key(False, "Keep only the first row of a problem that is repeated")
    verifier: Verifier | None = key(
        None, "What decides correctness in this set, in place of `reward.verifier`", unread=[_unread_verifier]
    )
    mend_backslashes: bool = key(
        True, "Restore LaTeX commands whose backslash was once read as an escape", may_differ=INCIDENTAL, sticky=True
    )
    task: Name | None = key(None, "The task of `reasoning_gym` to generate", unread=BY_KIND)
    args: dict[str, Any] = key({}, "The arguments of that task, or of `countdown`", unread=BY_KIND)
    size: Count | None = key(
        None, "How many problems to generate; null is 5,000 to train on, or 200 to test on", unread=BY_KIND
    )


@dataclass
class DataConfig(SourceConfig):
    filter: Filter = key({}, "The values to keep, by column; the value 3 also keeps `Level 3`")

    def faults(self, config: "Config") -> Iterator[str]:
        if config.command in ("train", "diagnose") and self.path is None and str(self.name).endswith("no_robots"):
            yield "data=no_robots has no answers to grade; use it with command=sft, or choose other data for RL"


GREEDY = when(lambda config: config.eval.temperature == 0, "eval.temperature=0 is greedy")
EXACT = when(lambda config: config.eval.similarity == "exact", "eval.similarity=exact has no threshold")
NO_EMBEDDING = when(lambda config: config.eval.similarity != "embedding", "only eval.similarity=embedding uses it")


@dataclass
class EvalConfig(SourceConfig):
    """Evaluation is off when both `name` and `path` are null."""

    split: Name = key("test", "The split of the named set", unread=BY_KIND)
    path: Name | None = key(
        None, "A local file, folder or pattern to read in place of `name`", may_differ=INCIDENTAL, input="file"
    )
    samples: Count = key(16, "How many samples to draw for each problem, which is also the largest k")
    every: Natural | None = key(
        None,
        "The steps between full evaluations; null draws a small curve in their place, and 0 does neither",
        unread=[NO_STEPS],
        may_differ=INCIDENTAL,
    )
    max_new_tokens: Count = key(3000, "The longest sample; unless you set it, it is at least as long as in training")
    temperature: NonNegative = key(0.6, "The sampling temperature; 0 is greedy")
    top_p: Share = key(0.95, "The probability mass that nucleus sampling keeps", unread=[GREEDY])
    similarity: str = key(
        "counts", "How UCC tells two solutions apart", choices=("counts", "exact", "tfidf", "embedding")
    )
    threshold: Share = key(0.9, "Solutions that are at least this similar count as one", unread=[EXACT])
    embedder: Name = key(
        "sentence-transformers/all-MiniLM-L6-v2",
        "The model that `similarity=embedding` uses, as a Hub id or a folder",
        unread=[NO_EMBEDDING],
        input="model",
    )
    label: str | None = key(
        None,
        "What the results call this set when there are several; null takes it from `path` or `name`",
        unread=[when(lambda config: not config.eval.sets, "there is only one eval set")],
        may_differ=SEEDS,
    )
    sets: dict[str, dict[str, Any]] = key({}, "Further sets by label, each with keys of `eval`", may_differ=SEEDS)
    max_prompt_tokens: Count | None = key(
        None, "Let this set's prompts be this long, even if `prompt.max_tokens` is less", may_differ=INCIDENTAL
    )
    env_args: dict[str, Any] = key(
        {},
        "The entries of `rollout.env_args` to replace in evaluation",
        unread=[when(lambda config: not config.rollout.env, "there is no rollout.env")],
    )

    def prompt_limit(self, prompt: "PromptConfig") -> int:
        return max(prompt.max_tokens, self.max_prompt_tokens or 0)

    def every_set(self) -> dict[str, "EvalConfig"]:
        """Give every set by its label, this one first. The others inherit its settings, but not its source."""
        first = re.sub(r"[^\w-]+", "_", PurePath(self.path or str(self.name)).name.split(".")[0]).strip("_")
        unshared = {item.name for item in fields(SourceConfig)} - {"limit", "mend_backslashes"} | {"label", "sets"}
        shared = {name: value for name, value in vars(self).items() if name not in unshared}
        others = {label: EvalConfig(**shared | own) for label, own in self.sets.items()}
        return {self.label or first or "eval": self} | others

    def faults(self, config: "Config") -> Iterator[str]:
        if not self.sets:
            return
        for label, own in self.sets.items():
            if not (own.get("name") or own.get("path")):
                yield f"eval.sets.{label} names no problems; set its path or name, or list a preset, as in eval=[a,b]"
            for name in own.keys() & {"every", "label", "sets"}:
                yield f"unknown key eval.sets.{label}.{name}; only the first set has it, as eval.{name}"
        if not (self.name or self.path):
            yield "eval.sets go beside a first set, and there is none; set eval= or eval.path, or eval.sets={}"
        labels = [next(iter(self.every_set())), *self.sets]
        for label in labels:  # A label names a folder, and is one part of a dotted key.
            if not re.fullmatch(r"\w[\w-]{0,63}", label) or label == MEAN:
                yield f"an eval set cannot be called {label!r}; use up to 64 letters, digits, _ and -, and not {MEAN}"
            if [other.casefold() for other in labels].count(label.casefold()) > 1:
                yield f"two eval sets are called {label}; rename one of eval.sets, or the first with eval.label"


NO_SHOTS = when(lambda config: config.prompt.style != "few_shot", "only prompt=few_shot shows worked examples")


@dataclass
class PromptConfig(Section):
    style: str = key("chat", "How a problem is shown, which `prompt=` sets", choices=("chat", "few_shot", "raw"))
    system: str | None = key(None, "The system prompt; null adds no system turn")
    thinking: bool = key(False, "Turn on thinking, in the chat templates that have it")
    max_tokens: Count = key(
        1024, "A longer prompt is skipped in training, and is an error in evaluation", unread=[NO_SAMPLING]
    )
    shots: Natural = key(0, "How many worked examples `prompt=few_shot` shows", unread=[NO_SHOTS])


@dataclass
class StageConfig(Section):
    """A stage is a stretch of the run. Each of its keys that is null keeps the run's own value."""

    steps: Count = key(0, "How many steps the stage takes")
    data: dict[str, Any] = key({}, "The keys of `data` to replace")
    filter: Filter = key({}, "Filters to add to `data.filter`")
    prompts: Count | None = key(None, "The stage's own `rollout.prompts`")
    group_size: Count | None = key(None, "The stage's own `rollout.group_size`")
    max_new_tokens: Count | None = key(None, "The stage's own `rollout.max_new_tokens`")
    max_prompt_tokens: Count | None = key(None, "The stage's own `prompt.max_tokens`")


@dataclass
class CurriculumConfig(Section):
    stages: list[StageConfig] = key([], "The stages of the run, each with its `steps` and its own settings")
    stop_after: Count | None = key(
        None, "Stop after this stage, counting from 1", unread=[only("train")], may_differ=PER_LAUNCH
    )

    def faults(self, config: "Config") -> Iterator[str]:
        if self.stop_after is not None and self.stop_after > len(self.stages):
            yield f"curriculum.stop_after={self.stop_after}, but the curriculum has {len(self.stages)} stages"
        if self.stages and config.command == "sft":
            yield "a curriculum is for RL; add curriculum=none to command=sft"
        total = sum(stage.steps for stage in self.stages)
        if self.stages and config.train.steps not in (None, total):
            yield (
                f"train.steps={config.train.steps}, but the curriculum's stages add up to {total}; "
                "set train.steps=null and change curriculum.stages.0.steps and so on, or use curriculum=none"
            )
