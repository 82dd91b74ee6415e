"""From graded samples to problems.jsonl, a summary and its table."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from evaluation.metrics.embedding import Embedder
from evaluation.metrics.majority import maj_at_k
from evaluation.metrics.pass_at_k import bootstrap_interval, pass_at_k, reported_ks
from evaluation.metrics.ucc import SIMILARITIES, cluster_sizes, ucc_at_k
from evaluation.metrics.votes import count_votes, in_one_spelling
from rewards.errors import UserError
from rewards.grade import TIMEOUT, WORKERS
from rewards.pool import WorkerPool

FORMAT_VERSION = 1
KINDS = ("Pass@", "Maj@", "UCC@")  # of metric, in the order shown
PERCENT = ("Pass@", "Maj@")
REWARD = "Reward"  # the one metric of a set that has no notion of correct


@dataclass
class _Tally:
    """One problem's rows. Their text stays on disk, so memory does not grow with the completions."""

    key: str
    labels: dict[str, Any]
    samples: int = 0
    correct_offsets: list[int] = field(default_factory=list)
    answers: Counter[tuple[str, bool]] = field(default_factory=Counter)  # each with its verdict


def summarise(
    samples_file: Path,
    *,
    answer: str,
    similarity: str = "counts",
    threshold: float = 0.9,
    sampling: dict[str, Any] | None = None,
    embedder: Embedder | None = None,
    maths: bool = True,
    workers: int = WORKERS,
    timeout: float = TIMEOUT,
    verifier: str | None = None,
) -> dict[str, Any]:
    """Summarise a graded samples.jsonl, whose rows may come in any order, and write problems.jsonl beside it.

    With `maths`, answers that the maths grader takes for equal vote together. `workers` and `timeout` are for that.
    `verifier` names the one that gave the verdicts, unless the maths grader did.
    """
    check_similarity(similarity, threshold)
    tallies, counts = _tally(samples_file)
    embedder = (embedder or Embedder()) if similarity == "embedding" else None
    ks = reported_ks(min(tally.samples for tally in tallies.values()))
    problems: list[dict[str, Any]] = []
    with (
        samples_file.open("rb") as file,
        atomic_writer(samples_file.with_name("problems.jsonl")) as out,
        closing(WorkerPool(workers, timeout)) as pool,
    ):
        for problem_id, tally in tallies.items():
            solutions = []
            for offset in tally.correct_offsets:
                file.seek(offset)
                solutions.append(json.loads(file.readline())["completion"])
            sizes = cluster_sizes(solutions, similarity, threshold, embedder)
            row = {"problem_id": problem_id, "key": tally.key, "samples": tally.samples, "correct": len(solutions)}
            # No vote is won without a correct answer, so such a problem is spared the algebra.
            votes = count_votes(in_one_spelling(tally.answers, verifier), pool if maths else None) if solutions else []
            row |= {"cluster_sizes": sizes, "majority": {str(k): maj_at_k(tally.samples, votes, k) for k in ks}}
            problems.append(row | tally.labels)
            out.write(json.dumps(problems[-1]) + "\n")

    # In a fixed order, so that neither the intervals nor the hash depend on the order of the rows.
    problems.sort(key=lambda problem: (problem["key"], problem["samples"], problem["cluster_sizes"]))
    metrics = {f"Pass@{k}": [100 * pass_at_k(p["samples"], p["correct"], k) for p in problems] for k in ks}
    metrics |= {f"Maj@{k}": [100 * p["majority"][str(k)] for p in problems] for k in ks}
    metrics |= {f"UCC@{k}": [ucc_at_k(p["samples"], p["cluster_sizes"], k) for p in problems] for k in ks}
    values = np.array(list(metrics.values())).T.copy()
    keys = [problem["key"] for problem in problems]
    return {
        "format_version": FORMAT_VERSION,
        **dict(zip(metrics, values.mean(axis=0).tolist(), strict=True)),
        "intervals": dict(zip(metrics, bootstrap_interval(values, keys).T.tolist(), strict=True)),
        "truncated": counts["truncated"] / counts["truncation_known"] if counts["truncation_known"] else None,
        "unanswered": counts["unanswered"] / counts["samples"],
        "timeouts": counts["timeouts"],
        "problems": len(problems),
        **({"distinct_problems": len(set(keys))} if len(set(keys)) < len(keys) else {}),
        "samples": counts["samples"],
        "measured": {
            "answer": answer,
            **({"verifier": verifier} if verifier else {}),
            "similarity": similarity,
            "threshold": threshold,
            **({"embedder": embedder.name} if embedder else {}),
            "problems_sha256": keys_sha256(keys),
            "sampling": sampling,
        },
    }


def check_similarity(similarity: str, threshold: float) -> None:
    if similarity not in SIMILARITIES:
        raise UserError(f"unknown similarity {similarity!r}; choose one of {', '.join(SIMILARITIES)}")
    if not 0 < threshold <= 1:
        raise UserError(f"the similarity threshold must be above 0 and at most 1, not {threshold}")


def problem_key(problem: str, gold: str, env_row: int | None = None) -> str:
    """Identifies a problem across runs and files, whatever its id and its line ends.

    An environment makes a problem of each row, from its columns and its seed, so rows of one text are no copies there.
    """
    return keys_sha256([" ".join(problem.split()), gold.strip(), *([] if env_row is None else [env_row])])[:16]


def sample_key(row: dict[str, Any]) -> str:
    return problem_key(row["problem"] or str(row["problem_id"]), row["gold"], row.get("env_row"))


def keys_sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _tally(samples_file: Path) -> tuple[dict[Any, _Tally], Counter[str]]:
    tallies: dict[Any, _Tally] = {}
    counts: Counter[str] = Counter()
    offset = 0
    with samples_file.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
                if row["problem_id"] not in tallies:
                    labels = {name: row[name] for name in ("subject", "level") if row.get(name) is not None}
                    tallies[row["problem_id"]] = _Tally(sample_key(row), labels)
                tally = tallies[row["problem_id"]]
                if row["correct"]:
                    tally.correct_offsets.append(offset)
                counts["unanswered"] += row["answer"] is None
                if row["answer"] is not None:
                    tally.answers[str(row["answer"]), bool(row["correct"])] += 1
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{samples_file}, row {number} is not a graded sample ({error!r:.80})") from error
            tally.samples += 1
            counts["samples"] += 1
            counts["timeouts"] += bool(row.get("timed_out"))
            counts["truncated"] += bool(row.get("truncated"))
            counts["truncation_known"] += row.get("truncated") is not None
            offset += len(line)
    if not tallies:
        raise UserError(f"{samples_file} has no samples")
    return tallies, counts


@contextmanager
def atomic_writer(path: Path, *, shared: bool = False) -> Iterator[TextIO]:
    """A file that takes the place of `path` only once it is whole. A `shared` one may have several writers."""
    partial = path.with_name(f".{path.name}{f'.{os.getpid()}' * shared}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, data: Any) -> None:
    with atomic_writer(Path(path)) as file:
        file.write(json.dumps(data, indent=2) + "\n")


def print_table(results: dict[str, Any]) -> None:
    """Print the metrics with their 95% intervals, before and after when there is a baseline."""
    if "sets" in results:
        print(f"{next(iter(results['sets']))}:")
    names = [name for name in results if name.startswith(KINDS) or name == REWARD]
    if not names:
        return
    names += [name for name in ("truncated", "unanswered", "unscored") if results.get(name) is not None]
    baseline = results.get("baseline")
    table = [["", "before", "after", "change"] if baseline else ["", "mean [95% interval]"]]
    table += [_row(name, name, results, baseline) for name in names]
    _print_rows(table)
    timeouts = f", {results['timeouts']:,} grader time-outs" if "timeouts" in results else ""
    print(f"{results['problems']:,} problems, {results['samples']:,} samples{timeouts}")
    if "best_start" in results:
        print(start_note(results["best_start"]))
    if results.get("shared_problems"):
        print(shared_note(results))
    if "teacher_kl" in results:
        values = [f"{one['teacher_kl']:.4f}" for one in (baseline, results) if one]
        print(f"KL to the teacher: {' → '.join(values)} nats a token")
    if "distinct_problems" in results:
        print(repeats_note(results["problems"], results["distinct_problems"]))
    if "sets" in results:
        print("\nEvery set:")
        _print_rows(
            [
                table[0],
                *(_row(f"{label} {name}", name, after, before) for label, name, after, before in by_set(results)),
            ]
        )
        for label, _, after, _ in by_set(results):
            if "best_start" in after:
                print(f"{label}: {start_note(after['best_start'])}")


def start_note(start: dict[str, Any]) -> str:
    chat, raw = (_metric("Pass@1", start[key]) for key in ("with_template", "without_template"))
    return (
        f"Before training, Pass@1 is {chat} with the chat template and {raw} without. "
        f"The gain over the better start is {_change('Pass@1', start['gain'])}."
    )


def shared_note(results: dict[str, Any]) -> str:
    outcome = "and were trained on" if results.get("shared_trained_on") else "and were left out of training"
    return f"{results['shared_problems']:,} evaluation problems are also in the training data, {outcome}."


def by_set(results: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any], dict[str, Any] | None]]:
    """For each set and then their mean: its label, its first metric, its summary, and that of any baseline."""
    after, before = (
        [*one.get("sets", {}).values(), one.get("mean")] for one in (results, results.get("baseline") or {})
    )
    for label, one, earlier in zip_longest([*results.get("sets", ()), "mean"], after, before):
        if one:
            yield label, next(iter(one["intervals"])), one, earlier


def _row(title: str, name: str, after: dict[str, Any], before: dict[str, Any] | None) -> list[str]:
    if not before:
        return [title, _cell(after, name)]
    change = "" if before.get(name) is None else _change(name, after[name] - before[name])
    return [title, _cell(before, name), _cell(after, name), change]


def _print_rows(table: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def repeats_note(problems: int, distinct: int) -> str:
    return f"The {problems:,} problems are copies of {distinct:,} distinct ones, and the intervals are over those."


def _cell(summary: dict[str, Any], name: str) -> str:
    if summary.get(name) is None:
        return ""
    bounds = ", ".join(_metric(name, bound).rstrip("%") for bound in summary["intervals"].get(name, []))
    return f"{_metric(name, summary[name]):>6}" + (f" [{bounds}]" if bounds else "")


def _change(name: str, gap: float) -> str:
    """From 4.3% to 43.0% is +38.7 points. In percent it would be +900."""
    return _metric(name, gap, "+").replace("%", " points")


def _metric(name: str, value: float, sign: str = "") -> str:
    if name == REWARD:
        return f"{value:{sign}z.4f}"
    if name.startswith("UCC@"):
        return f"{value:{sign}z.2f}"
    return f"{value if name.startswith(PERCENT) else 100 * value:{sign}z.1f}%"
