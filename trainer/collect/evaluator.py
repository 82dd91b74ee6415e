"""Sample and score held-out problems. Each finished problem is written at once, so a stop loses none of those."""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from evaluation.files.json_text import as_json
from evaluation.files.runs import MEAN
from evaluation.files.writing import atomic_writer, write_json
from evaluation.metrics.clusters import Embedder
from evaluation.metrics.results import mean_of, summarise, summarise_rewards
from rewards import RewardMix
from rewards.errors import UserError
from rewards.verifiers import MATHS
from trainer.collect.episodes import episode_fields
from trainer.collect.groups import GroupSampler, Reader
from trainer.collect.rewarder import Rewarder, reward_groups
from trainer.config import Config, EvalConfig, PromptConfig
from trainer.data.prompts import Prompter
from trainer.data.tasks import Task
from trainer.data.verifying import verifier_columns
from trainer.errors import Interrupted
from trainer.system.progress import progress_bar
from trainer.system.ranks import Ranks
from trainer.types import Group, Problem

log = logging.getLogger(__name__)

Summary = dict[str, Any]
Evaluate = Callable[[Path], Summary]  # Such a function fills a folder, and writes the folder's results.json last.
Numbered = tuple[int, Group]

# Async reward functions get this many problems at once, or as many as were sampled in this many seconds.
AWAITED_PROBLEMS, AWAITED_SECONDS = 32, 30.0


@dataclass(eq=False)
class EvalSet:
    label: str
    key: str  # This is the set's section of the config: `eval`, or `eval.sets.LABEL`.
    settings: EvalConfig
    tasks: list[Task]
    embedder: Embedder | None = None
    rewarder: Rewarder | None = None  # A set that has no verifier is measured by its mean reward.

    def cheaper(self, tasks: list[Task], samples: int) -> EvalSet:
        """Return the set with these tasks, with at most this many samples of each, and with no embeddings."""
        settings = replace(self.settings, samples=min(self.settings.samples, samples), similarity="exact")
        return replace(self, tasks=tasks, settings=settings, embedder=None)


@dataclass
class Evaluator:
    """The first set's files go in an evaluation's own folder, and each further set's in sets/LABEL inside it."""

    sets: list[EvalSet]
    config: Config
    ranks: Ranks
    has_episodes: bool

    @property
    def tasks(self) -> list[Task]:
        return [task for one in self.sets for task in one.tasks]

    @property
    def problems(self) -> dict[str, list[Problem]]:
        """The problems of each set, by the set's section of the config."""
        return {one.key: [task.problem for task in one.tasks] for one in self.sets}

    @property
    def rewarded(self) -> set[str]:
        """The labels of the sets that are measured by their reward."""
        return {one.label for one in self.sets if one.rewarder}

    def part(self, samples: int) -> Evaluator:
        """Return an evaluator that takes at most this many samples, of problems spread evenly over the first set."""
        first, size = self.sets[0], len(self.sets[0].tasks)
        count = min(samples, size)
        tasks = [first.tasks[index * size // count] for index in range(count)]
        return replace(self, sets=[first.cheaper(tasks, samples // count)])

    def without_template(self, groups: GroupSampler) -> Evaluate | None:
        """Return an evaluation that makes each problem the whole prompt, and takes enough samples for Pass@1.

        There is none if the run uses no chat template, or if the problems need one for their turns or tools.
        """
        roles = {tuple(turn["role"] for turn in task.problem.messages or ()) for task in self.tasks}
        needs_template = self.has_episodes or roles - {(), ("user",), ("system", "user")}
        if self.config.prompt.style != "chat" or needs_template or self.rewarded:
            return None
        prompt, sets = PromptConfig("raw"), []
        prompter = Prompter(prompt, groups.reader.tokenizer)
        for one in self.sets:
            # Only the prompt changes. The problem keeps its conversation, which a verifier may read.
            tasks = [replace(task, prompt=prompter.encode(replace(task.problem, messages=None))) for task in one.tasks]
            sets.append(one.cheaper(tasks, max(4, one.settings.samples // 4)))
        return partial(replace(self, sets=sets, config=replace(self.config, prompt=prompt)), groups=groups)

    def __call__(self, folder: Path, groups: GroupSampler) -> Summary:
        """Fill `folder` and return its summary. Every evaluation of a run uses the same random numbers."""
        places = {one: folder if one is self.sets[0] else folder / "sets" / one.label for one in self.sets}
        groups.sampler.refresh()
        whole = all(self._sample(one, place, groups) for one, place in places.items())
        groups.sampler.release()
        if not whole:
            raise Interrupted
        return self.ranks.on_main(lambda: self._conclude(folder, places))

    def _sample(self, one: EvalSet, folder: Path, groups: GroupSampler) -> bool:
        """Sample what is left of one set, and say whether every rank got to its end."""
        settings, rewarder, ranks = one.settings, one.rewarder, self.ranks
        finished = ranks.on_main(lambda: set(_parts(folder)))
        left = [(number, task) for number, task in enumerate(one.tasks) if number not in finished]
        if finished:
            log.info("Going on with the evaluation: %d of %d problems are done", len(finished), len(one.tasks))
        mine = dict(left[ranks.rank :: ranks.size])  # Ranks take turns, since sets are often ordered by subject.

        def must_stop() -> bool:
            return groups.interrupted() or bool(rewarder and rewarder.user_code.fault)

        sampling = groups.sampling(temperature=settings.temperature, top_p=settings.top_p, interrupted=must_stop)
        size, tokens, seed = settings.samples, settings.max_new_tokens, self.config.seed
        sampled = groups.sample(mine, size, tokens, sampling, seed, "eval", env_args=settings.env_args)
        bar = progress_bar(sampled, f"Evaluating {folder.name}", "problem", ranks.main, total=len(mine), leave=False)
        written = 0
        with (folder / f"part-{ranks.rank}.jsonl").open("a") as part:
            for number, group in self._rewarded(bar, rewarder, groups.reader) if rewarder else bar:
                samples = list(_rows(group, groups.env_row(number)))
                # An environment's messages may hold values that JSON lacks, such as dates.
                print(json.dumps({"number": number, "samples": samples}, default=str), file=part, flush=True)
                written += 1
        if rewarder:
            rewarder.user_code.agree()
        return not ranks.any(written < len(mine))

    def _rewarded(self, sampled: Iterable[Numbered], rewarder: Rewarder, reader: Reader) -> Iterator[Numbered]:
        """Yield the groups that got their rewards. A fault is raised later, by `agree`.

        Each problem has a call of its own, so its rewards do not depend on the ranks or on where a resume began.
        """
        # The functions are always told that the run is at its end, so that a schedule cannot pass for a gain.
        steps = self.config.train.steps or sum(stage.steps or 0 for stage in self.config.curriculum.stages) or 1
        for batch in _batches(sampled, rewarder.mix):
            groups = [group for _, group in batch]
            texts = [rewarder.texts(group, reader) for group in groups]
            rewarder.user_code.alone(partial(reward_groups, groups, rewarder.mix, steps, steps, texts, apart=True))
            if rewarder.user_code.fault is None:
                yield from batch

    def _conclude(self, folder: Path, places: dict[EvalSet, Path]) -> Summary:
        """Write results.json, with the first set's metrics at the top, and only then delete the ranks' part files."""
        sets = {one.label: self._summarise(one, place) for one, place in places.items()}
        for one, place in places.items():
            sets[one.label]["samples_file"] = (place / "samples.jsonl").relative_to(folder).as_posix()
        summary = sets[self.sets[0].label] | ({"sets": sets, MEAN: mean_of(folder, sets)} if len(sets) > 1 else {})
        write_json(folder / "results.json", summary)
        for place in places.values():
            _delete_parts(place)
        return summary

    def _summarise(self, one: EvalSet, folder: Path) -> Summary:
        """Join the part files into samples.jsonl, in the order of the problems, and compute the set's metrics."""
        config, settings, places, file = self.config, one.settings, _parts(folder), folder / "samples.jsonl"
        with atomic_writer(file) as samples:
            for number in range(len(one.tasks)):
                path, offset = places[number]
                with path.open("rb") as part:
                    part.seek(offset)
                    samples.writelines(json.dumps(row) + "\n" for row in json.loads(part.readline())["samples"])

        # The summary records how the samples were made, so that evaluations which differ in that are never compared.
        sampling = _keys(settings, "temperature", "top_p", "max_new_tokens")
        sampling |= _keys(config.rollout, "tools", "env", "max_turns") if self.has_episodes else {}
        if config.rollout.env and (env_args := config.rollout.env_args | settings.env_args):
            sampling["env_args"] = env_args
        prompt = {key: value for key, value in asdict(config.prompt).items() if key != "max_tokens"}
        sampling |= {"prompt": prompt, "stop": config.rollout.stop}
        if one.rewarder:
            reward = _keys(config.reward, "functions", "weights", "clamp", "keep_stop", "keep_opening")
            reward |= one.rewarder.measured
            if summary := summarise_rewards(file, sampling=sampling, reward=reward):
                return summary
            _delete_parts(folder)  # A corrected function will then be asked again.
            raise UserError(f"no reward function applies to any of {file}; correct reward.functions")
        verifier = one.tasks[0].problem.verifier
        return summarise(
            file,
            **_keys(config.reward, "answer", "workers", "timeout"),
            **_keys(settings, "similarity", "threshold"),
            sampling=sampling,
            embedder=one.embedder,
            maths=verifier == MATHS,
            verifier=None if verifier == MATHS else verifier,
        )


def _batches(sampled: Iterable[Numbered], mix: RewardMix) -> Iterator[list[Numbered]]:
    """Gather groups for async functions to work on together. Plain functions get each group as soon as it comes."""
    batch, due = [], time.monotonic() + AWAITED_SECONDS
    for numbered in sampled:
        batch.append(numbered)
        if not mix.is_async or len(batch) == AWAITED_PROBLEMS or time.monotonic() > due:
            yield batch
            batch, due = [], time.monotonic() + AWAITED_SECONDS
    if batch:
        yield batch


def _keys(section: object, *names: str) -> dict[str, Any]:
    return {name: getattr(section, name) for name in names}


def _delete_parts(folder: Path) -> None:
    for path in folder.glob("part-*.jsonl"):
        path.unlink()


def _parts(folder: Path) -> dict[int, tuple[Path, int]]:
    """Return the file and offset of each finished problem's line, and remove any line that a kill cut short."""
    folder.mkdir(parents=True, exist_ok=True)
    places = {}
    for path in folder.glob("part-*.jsonl"):
        offset = 0
        with path.open("rb") as part:
            for line in part:
                if line.endswith(b"\n"):
                    places[json.loads(line)["number"]] = (path, offset)
                    offset += len(line)
        os.truncate(path, offset)
    return places


def _rows(group: Group, env_row: int | None = None) -> Iterator[dict[str, Any]]:
    problem, episode = group.problem, group.completions[0].episode
    columns = {name.lower(): value for name, value in problem.columns.items()}
    facets = {"subject": columns.get("subject", columns.get("type")), "level": columns.get("level")}
    # These columns let `tether score --verifier` grade the file again.
    given = {} if problem.verifier == MATHS else {"columns": as_json(verifier_columns(problem, episode))}
    for index, (completion, text, verdict) in enumerate(
        zip(group.completions, group.texts, group.verdicts, strict=True)
    ):
        yield {
            "problem_id": problem.id,
            "problem": problem.text,
            "gold": problem.gold,
            "completion": text,
            "answer": verdict.answer,
            "correct": verdict.correct if problem.verifier else None,
            "truncated": completion.truncated,
            "timed_out": verdict.timed_out,
            "tokens": completion.trained_tokens,
            **episode_fields(completion),
            **({} if env_row is None else {"env_row": env_row}),
            **{name: value for name, value in facets.items() if isinstance(value, str | int)},
            **(_rewards(group, index) if group.rewards else {}),
            **given,
        }


def _rewards(group: Group, index: int) -> dict[str, Any]:
    parts = {name: values[index] for name, values in group.reward_parts.items()}
    return {"reward": group.scored.get(index), "reward_parts": as_json(parts), **group.extra_of(index)}
