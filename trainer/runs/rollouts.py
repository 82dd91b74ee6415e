"""Keep each step's completions in the run's `rollouts/`, within a bound on disk. Only rank 0 does so."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from evaluation.files.rollouts import FOLDER, MARK, is_foreign, step_file, step_files
from evaluation.pages.samples import transcript_text
from rewards.errors import UserError
from trainer.collect.rollout import Rollout
from trainer.runs.folder import has_progress
from trainer.system.disk import sync
from trainer.types import Completion, Group

log = logging.getLogger(__name__)

# Every file has the same types, even where a column is empty, so that the folder reads as one table.
COLUMNS = {
    **dict.fromkeys(("step", "stage", "group", "sample"), pa.int32()),
    **dict.fromkeys(("problem_id", "problem", "gold", "completion", "answer"), pa.string()),
    **dict.fromkeys(("correct", "truncated", "dropped", "replayed"), pa.bool_()),
    "length": pa.int32(),
    **dict.fromkeys(("prompt_ids", "ids", "versions"), pa.list_(pa.int32())),
    "trained": pa.list_(pa.bool_()),
    "token_advantages": pa.list_(pa.float32()),
    **dict.fromkeys(("advantage", "reward"), pa.float64()),
}


class RolloutWriter:
    """A thread writes each step while the next one is sampled. Whoever saves a checkpoint calls `wait` first."""

    def __init__(self, run: Path, gigabytes: float) -> None:
        self.run, self.bound = run, gigabytes * 1e9
        self._thread: threading.Thread | None = None
        self._warned = False
        if self.bound and is_foreign(run):
            fault = f"{run / FOLDER} was not written by Tether"
            if not has_progress(run):
                raise UserError(f"{fault}; move it away, or set checkpoint.rollouts_gb=0")
            log.warning("%s, so it is left alone, and the run goes on without keeping its rollouts", fault)
            self.bound = 0

    def rewind(self, step: int) -> None:
        """Remove the steps after `step`, which are about to be made again."""
        for later, path in step_files(self.run).items():
            if later > step:
                path.unlink()

    def inherit(self, parent: Path, step: int, functions: Sequence[str]) -> None:
        """Copy a parent's steps up to a fork. They get empty columns for the reward functions that the fork adds."""
        for number, path in step_files(parent).items():
            if self.bound and number <= step:
                self._attempt(number, partial(_read_with, path, functions))

    def add(self, rollout: Rollout) -> None:
        """Start to write a step that has made its updates. Nothing changes its groups after that."""
        if self.bound:
            self.wait()
            self._thread = threading.Thread(target=self._attempt, args=(rollout.step, lambda: as_table(rollout)))
            self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _attempt(self, step: int, make_table: Callable[[], pa.Table]) -> None:
        try:
            self._write(step, make_table())
        except Exception as error:  # A run is worth more than the record of one of its steps.
            log.warning("The rollouts of step %d are not kept: %s", step, error)

    def _write(self, step: int, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, compression="zstd", write_statistics=["step", "problem_id"])
        content, path = sink.getvalue(), step_file(self.run, step)
        if content.size > self.bound:
            raise ValueError(f"they take {content.size / 1e9:.2g} GB, which is more than checkpoint.rollouts_gb")
        self._make_room(content.size)
        path.parent.mkdir(exist_ok=True)
        (path.parent / MARK).touch()
        draft = path.with_name(".step.partial")
        try:
            draft.write_bytes(content)
            sync(draft)
            draft.replace(path)
            sync(path.parent)
        finally:
            draft.unlink(missing_ok=True)

    def _make_room(self, needed: int) -> None:
        """Remove odd steps, then those that 4 does not divide, and so on, each oldest first. Step 1 goes last."""
        sizes = {step: path.stat().st_size for step, path in step_files(self.run).items()}
        excess = sum(sizes.values()) + needed - self.bound
        if excess > 0 and not self._warned:
            self._warned = True
            log.warning("%s has reached checkpoint.rollouts_gb, so earlier steps are thinned out", self.run / FOLDER)
        for step in sorted(sizes, key=lambda step: (step == 1, step & -step, step)):
            if excess > 0:
                step_file(self.run, step).unlink()
                excess -= sizes[step]


def as_table(rollout: Rollout) -> pa.Table:
    groups, kept = rollout.drawn + rollout.replayed, set(map(id, rollout.groups))
    parts = {f"reward/{name}": pa.float64() for group in groups for name in group.reward_parts if "/" not in name}
    # Every file must have the same columns, so the metrics that reward functions log now and then share one.
    schema, batches = pa.schema(COLUMNS | parts | {"logged": pa.map_(pa.string(), pa.float64())}), []
    for number, group in enumerate(groups):  # Arrow holds the GIL while it converts, so it gets one group at a time.
        shared = {"step": rollout.step, "stage": rollout.stage.number, "group": number}
        shared |= {"dropped": id(group) not in kept, "replayed": number >= len(rollout.drawn)}
        rows = [shared | row for row in _rows(group, id(group) in kept)]
        batches.append(pa.RecordBatch.from_pylist(rows, schema))
    return pa.Table.from_batches(batches, schema)


def _rows(group: Group, kept: bool) -> Iterator[dict[str, Any]]:
    problem = group.problem
    # Under `reward.shuffle`, a row has the reward that it earned, and the advantage of the one that it was dealt.
    earned = {group.dealt.get(index, index): reward for index, reward in group.scored.items()}
    for index, (completion, verdict) in enumerate(zip(group.completions, group.verdicts, strict=True)):
        episode = completion.episode
        texts = {
            "problem_id": problem.id,
            "problem": problem.text + (episode.opening if episode else ""),
            "gold": problem.gold,
            "completion": transcript_text(episode.messages) if episode else group.texts[index],
            "answer": verdict.answer,
        }
        yield {
            # Text that came from JSON may hold half a surrogate pair, which UTF-8 cannot encode.
            **{name: text and text.encode(errors="backslashreplace") for name, text in texts.items()},
            "sample": index,
            "correct": verdict.correct if problem.verifier else None,
            "truncated": completion.truncated,
            "length": len(completion.ids),
            "prompt_ids": completion.prompt,
            "ids": completion.ids,
            "versions": None if completion.versions is None else completion.versions.numpy(),
            "trained": completion.trained,
            "reward": earned.get(index),
            **{f"reward/{name}": values[index] for name, values in group.reward_parts.items()},
            "logged": [(name, values[index]) for name, values in group.reward_parts.items() if "/" in name],
            **(_advantages(completion) if kept and completion.trained_tokens else {}),
        }


def _advantages(completion: Completion) -> dict[str, Any]:
    """A method such as PPO makes its advantages in a `prepare_` hook, which gives them the name "advantage"."""
    tokens = completion.extra.get("advantage")
    if tokens is None or tokens.ndim != 1:
        tokens = completion.token_advantages
    if tokens is None:
        return {"advantage": completion.advantage}
    values = tokens.float().numpy()
    return {"advantage": values[completion.trained or slice(None)].mean(dtype=float), "token_advantages": values}


def _read_with(path: Path, functions: Sequence[str]) -> pa.Table:
    table = pq.ParquetFile(path).read()
    for name in functions:
        if f"reward/{name}" not in table.column_names:
            table = table.append_column(f"reward/{name}", pa.nulls(len(table), pa.float64()))
    return table
