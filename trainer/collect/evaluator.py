"""Sample and score held-out problems. Each finished problem is written at once, so a stop loses none of them."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from evaluation.files.json_text import as_json
from evaluation.files.runs import MEAN
from evaluation.metrics.embedding import Embedder
from evaluation.metrics.mean_reward import summarise_rewards
from evaluation.metrics.results import atomic_writer, summarise, write_json
from evaluation.pages.sets import mean_of
from rewards.errors import UserError
from rewards.verifiers import MATHS
from trainer.collect.episodes import episode_fields
from trainer.collect.groups import GroupSampler
from trainer.collect.held_out_reward import HeldOutReward
from trainer.config import EvalConfig, PromptConfig, RewardConfig
from trainer.data.prompts import Prompter
from trainer.data.tasks import Task
from trainer.data.verifying import verifier_columns
from trainer.errors import Interrupted
from trainer.model import ModelInfo
from trainer.runs.console import progress_bar
from trainer.system.ranks import Ranks
from trainer.types import Group

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Evaluator:
    tasks: list[Task]
    settings: EvalConfig
    # The summary records these three, so that evaluations made in different ways are never compared.
    prompt: PromptConfig
    answer_format: str
    stop_strings: list[str]
    seed: int
    ranks: Ranks

    label: str = "eval"
    episodes: dict[str, Any] = field(default_factory=dict, kw_only=True)  # recorded too: the tools, env and turns
    others: list[Evaluator] = field(default_factory=list)  # further sets, each in the folder sets/LABEL
    embedder: Embedder | None = None
    reward: RewardConfig = field(default_factory=RewardConfig)  # its workers and time-out serve Maj@k's votes
    rewarder: HeldOutReward | None = None  # for a set that has no verifier

    @property
    def every_set(self) -> list[Evaluator]:
        return [self, *self.others]

    @property
    def all_tasks(self) -> list[Task]:
        return [task for one in self.every_set for task in one.tasks]

    def part(self, samples: int) -> Evaluator:
        """The first set cut down to at most this many samples, of problems at even distances in it."""
        count = min(samples, len(self.tasks))
        tasks = [self.tasks[index * len(self.tasks) // count] for index in range(count)]
        settings = replace(self.settings, samples=min(self.settings.samples, samples // count), similarity="exact")
        return replace(self, tasks=tasks, settings=settings, others=[], embedder=None)

    def without_template(self, info: ModelInfo) -> Evaluator | None:
        """The same sets with each problem as the whole prompt, and with enough samples for Pass@1.

        There is none where the run uses no template, or where the problems need one for their turns or tools.
        """
        roles = {tuple(turn["role"] for turn in task.problem.messages or ()) for task in self.all_tasks}
        if self.prompt.style != "chat" or self.episodes or roles - {(), ("user",), ("system", "user")}:
            return None
        if any(one.rewarder for one in self.every_set):
            return None
        prompt = PromptConfig("raw")
        prompter = Prompter(prompt, info.tokenizer)

        def bare(one: Evaluator) -> Evaluator:
            problems = [replace(task.problem, messages=None) for task in one.tasks]
            # The problem itself stays as it is, since a verifier may read its conversation.
            tasks = [
                replace(task, prompt=prompter.encode(bare)) for task, bare in zip(one.tasks, problems, strict=True)
            ]
            samples = min(one.settings.samples, max(4, one.settings.samples // 4))
            settings = replace(one.settings, samples=samples, similarity="exact")
            return replace(one, tasks=tasks, settings=settings, prompt=prompt, embedder=None, others=[])

        return replace(bare(self), others=list(map(bare, self.others)))

    def __call__(self, folder: Path, groups: GroupSampler, interrupted: Callable[[], bool]) -> dict[str, Any]:
        """Fill `folder` and return its summary. Every evaluation of a run uses the same random numbers."""
        places = {one: folder if one is self else folder / "sets" / one.label for one in self.every_set}
        groups.sampler.refresh()
        whole = all(one._sample(place, groups, interrupted) for one, place in places.items())
        groups.sampler.release()
        if not whole:
            raise Interrupted
        return self.ranks.on_main(lambda: self._conclude(folder, places))

    def _sample(self, folder: Path, groups: GroupSampler, interrupted: Callable[[], bool]) -> bool:
        """Sample what is left of this set, and say whether every rank got to its end."""
        settings, ranks = self.settings, self.ranks
        finished = ranks.on_main(lambda: set(_parts(folder)))
        left = [(number, task) for number, task in enumerate(self.tasks) if number not in finished]
        if finished:
            log.info("Going on with the evaluation: %d of %d problems are done", len(finished), len(self.tasks))
        mine = dict(left[ranks.rank :: ranks.size])  # round-robin, since sets are ordered by subject
        rewarder = self.rewarder
        stop = (lambda: interrupted() or rewarder.user_code.fault is not None) if rewarder else interrupted
        sampling = groups.reader.sampling(temperature=settings.temperature, top_p=settings.top_p, interrupted=stop)
        sampled = groups.sample(mine, settings.samples, settings.max_new_tokens, sampling, self.seed, "eval")
        bar = progress_bar(sampled, f"Evaluating {folder.name}", "problem", ranks.main, total=len(mine), leave=False)
        written = 0
        with (folder / f"part-{ranks.rank}.jsonl").open("a") as part:
            for number, group in bar:
                if rewarder and not rewarder.score(group, groups.reader):
                    continue
                samples = list(_rows(group, groups.env_row(number)))
                print(json.dumps({"number": number, "samples": samples}), file=part, flush=True)
                written += 1
        if rewarder:
            rewarder.user_code.agree()
        return not ranks.any(written < len(mine))

    def _conclude(self, folder: Path, places: dict[Evaluator, Path]) -> dict[str, Any]:
        """The first set's keys stand at the top, as if it were the only one. No part goes until all is written."""
        sets = {
            one.label: one._summarise(place)
            | {"samples_file": (place / "samples.jsonl").relative_to(folder).as_posix()}
            for one, place in places.items()
        }
        summary = sets[self.label] | ({"sets": sets, MEAN: mean_of(folder, sets)} if self.others else {})
        write_json(folder / "results.json", summary)
        for place in places.values():
            for path in place.glob("part-*.jsonl"):
                path.unlink()
        return summary

    def _summarise(self, folder: Path) -> dict[str, Any]:
        settings, places = self.settings, _parts(folder)
        with atomic_writer(folder / "samples.jsonl") as samples:
            for number in range(len(self.tasks)):
                path, offset = places[number]
                with path.open("rb") as part:
                    part.seek(offset)
                    samples.writelines(json.dumps(row) + "\n" for row in json.loads(part.readline())["samples"])
        sampling = {key: getattr(settings, key) for key in ("temperature", "top_p", "max_new_tokens")} | self.episodes
        prompt = {key: value for key, value in asdict(self.prompt).items() if key != "max_tokens"}
        sampling |= {"prompt": prompt, "stop": self.stop_strings}
        if self.rewarder:
            summary = summarise_rewards(folder / "samples.jsonl", sampling=sampling, reward=self.rewarder.describe())
            if summary is None:
                for path in folder.glob("part-*.jsonl"):  # so that a corrected function is asked again
                    path.unlink()
                raise UserError(
                    f"no reward function applies to any of {folder / 'samples.jsonl'}; correct reward.functions"
                )
            return summary
        verifier = self.tasks[0].problem.verifier
        return summarise(
            folder / "samples.jsonl",
            answer=self.answer_format,
            similarity=settings.similarity,
            threshold=settings.threshold,
            sampling=sampling,
            embedder=self.embedder,
            maths=verifier == MATHS,
            verifier=None if verifier == MATHS else verifier,
            workers=self.reward.workers,
            timeout=self.reward.timeout,
        )


def _parts(folder: Path) -> dict[int, tuple[Path, int]]:
    """Where each finished problem's line starts. A line that a kill cut short is removed."""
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
    # With these, `evaluation score --verifier` can grade the file again.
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
