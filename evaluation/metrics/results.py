"""Summarise a samples.jsonl: write one row for each problem to problems.jsonl, and average the rows into metrics."""

import hashlib
import json
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from evaluation.files.runs import Evaluation, Row, read_lines
from evaluation.files.writing import FORMAT_VERSION, atomic_writer
from evaluation.metrics.at_k import maj_at_k, problem_score
from evaluation.metrics.clusters import Embedder, check_similarity, cluster_sizes
from evaluation.metrics.names import KINDS, REWARD, reported_ks
from evaluation.metrics.votes import count_votes, in_one_spelling
from evaluation.stats.paired import bootstrap_interval, intervals, scores, shared_metrics
from rewards.errors import UserError
from rewards.grade import TIMEOUT, WORKERS
from rewards.pool import WorkerPool


@dataclass
class _Tally:
    """What is kept of one problem's samples. Their text stays on disk, so memory does not grow with the completions."""

    row: Row  # This holds the problem's id, key and labels.
    samples: int = 0
    correct_offsets: list[int] = field(default_factory=list)  # The correct samples begin at these bytes of the file.
    answers: Counter[tuple[str, bool]] = field(default_factory=Counter)  # Each answer is counted with its verdict.


def summarise(
    samples_file: Path,
    *,
    answer: str,
    similarity: str = "counts",
    threshold: float = 0.9,
    sampling: Row | None = None,
    embedder: Embedder | None = None,
    maths: bool = True,
    workers: int = WORKERS,
    timeout: float = TIMEOUT,
    verifier: str | None = None,
) -> Row:
    """Summarise graded samples, which may come in any order, by Pass@k, Maj@k and UCC@k.

    With `maths`, answers that the maths grader takes for equal vote together, which needs `workers` and `timeout`.
    `verifier` names the verifier that gave the verdicts, unless the maths grader gave them.
    """
    check_similarity(similarity, threshold)
    tallies, counts = _tally(samples_file)
    embedder = (embedder or Embedder()) if similarity == "embedding" else None
    ks = reported_ks(min(tally.samples for tally in tallies))
    problems = []
    with samples_file.open("rb") as file, closing(WorkerPool(workers, timeout)) as pool:
        for tally in tallies:
            solutions = []
            for offset in tally.correct_offsets:
                file.seek(offset)
                solutions.append(json.loads(file.readline())["completion"])
            sizes = cluster_sizes(solutions, similarity, threshold, embedder)
            # No vote is won without a correct answer, so such a problem is spared the algebra.
            votes = count_votes(in_one_spelling(tally.answers, verifier), pool if maths else None) if solutions else []
            row = tally.row | {"samples": tally.samples, "correct": len(solutions), "cluster_sizes": sizes}
            problems.append(row | {"majority": {str(k): maj_at_k(tally.samples, votes, k) for k in ks}})
    facts = {
        "truncated": counts["truncated"] / counts["truncation_known"] if counts["truncation_known"] else None,
        "unanswered": counts["unanswered"] / counts["samples"],
        "timeouts": counts["timeouts"],
    }
    measured: Row = {"answer": answer, **({"verifier": verifier} if verifier else {})}
    measured |= {"similarity": similarity, "threshold": threshold, **({"embedder": embedder.name} if embedder else {})}
    metrics = [f"{kind}{k}" for kind in KINDS for k in ks]
    return _write_and_average(samples_file, problems, metrics, facts, counts["samples"], measured, sampling)


def summarise_rewards(samples_file: Path, *, sampling: Row, reward: Row) -> Row | None:
    """Summarise samples by their mean reward. Samples without a reward are left out; if all are, return None."""
    problems: dict[str, Row] = {}
    totals: dict[str, list[float]] = defaultdict(list)
    parts: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))  # [function][problem]
    counts: Counter[str] = Counter()
    sound: set[str] = set()  # These problems have an episode in which the environment did not fail.
    for row in read_lines(samples_file):
        counts.update(samples=1, truncated=int(row["truncated"]), unscored=int(row["reward"] is None))
        counts.update(failed=int("failure" in row))
        if row["reward"] is None:
            continue
        if (name := row["problem_id"]) not in problems:
            problems[name] = _problem_row(row)
        totals[name].append(row["reward"])
        if not row.get("failure"):
            sound.add(name)
        for function, value in row["reward_parts"].items():
            if value is not None:
                parts[function][name].append(value)
    if not problems:
        return None
    # A failed episode scores below the rest of its group. Where the whole group failed, it gets the set's lowest score.
    lowest = min(map(min, totals.values()))
    totals |= {name: [lowest] * len(totals[name]) for name in totals.keys() - sound}
    rows = [row | {"samples": len(totals[name]), "reward": fmean(totals[name])} for name, row in problems.items()]
    facts: Row = {"reward_parts": {function: fmean(map(fmean, each.values())) for function, each in parts.items()}}
    facts |= {name: counts[name] / counts["samples"] for name in ("truncated", "unscored")}
    facts |= {"failed": counts["failed"] / counts["samples"]} if counts["failed"] else {}
    return _write_and_average(samples_file, rows, [REWARD], facts, counts["samples"], {"reward": reward}, sampling)


def mean_of(folder: Path, sets: dict[str, Row]) -> Row:
    """Average the metrics that several evaluation sets share. Each set counts the same, whatever its size."""
    mean = Evaluation(folder, {"parts": sets})
    if not (shared := shared_metrics(list(mean.parts.values()))):
        return {}
    values = {metric: sum(summary[metric] for summary in sets.values()) / len(sets) for metric in shared}
    return values | {"intervals": {metric: list(ends) for metric, ends in intervals(scores([mean], shared)).items()}}


def problem_key(problem: str, gold: str, env_row: int | None = None) -> str:
    """Make the key that identifies a problem across runs and files, whatever its id and its spacing.

    An environment makes a different problem of each row, even of rows with equal text, so its row is part of the key.
    """
    return _sha256([" ".join(problem.split()), gold.strip(), *([] if env_row is None else [env_row])])[:16]


def _sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _problem_row(sample: Row) -> Row:
    """Begin a row of problems.jsonl from the problem's first sample."""
    key = problem_key(sample["problem"] or str(sample["problem_id"]), sample["gold"], sample.get("env_row"))
    labels = {name: sample[name] for name in ("subject", "level") if sample.get(name) is not None}
    return {"problem_id": sample["problem_id"], "key": key, **labels}


def _tally(samples_file: Path) -> tuple[list[_Tally], Counter[str]]:
    """Read the file once, for a tally of each problem and for counts over all the samples."""
    tallies: dict[Any, _Tally] = {}
    counts: Counter[str] = Counter()
    offset = 0
    with samples_file.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
                if row["problem_id"] not in tallies:
                    tallies[row["problem_id"]] = _Tally(_problem_row(row))
                tally = tallies[row["problem_id"]]
                if row["correct"]:
                    tally.correct_offsets.append(offset)
                if row["answer"] is not None:
                    tally.answers[str(row["answer"]), bool(row["correct"])] += 1
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{samples_file}, row {number} is not a graded sample ({error!r:.80})") from error
            tally.samples += 1
            counts.update(samples=1, unanswered=row["answer"] is None, timeouts=int(bool(row.get("timed_out"))))
            counts.update(truncated=bool(row.get("truncated")), truncation_known=row.get("truncated") is not None)
            offset += len(line)
    if not tallies:
        raise UserError(f"{samples_file} has no samples")
    return list(tallies.values()), counts


def _write_and_average(
    samples_file: Path, rows: list[Row], metrics: list[str], facts: Row, samples: int, how: Row, sampling: Row | None
) -> Row:
    """Write problems.jsonl, and return the summary: the metrics, further `facts`, and `how` they were measured."""
    with atomic_writer(samples_file.with_name("problems.jsonl")) as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    # The order is fixed, so that neither the intervals nor the hash depend on the order of the samples.
    rows = sorted(rows, key=lambda row: (row["key"], row.get("reward", row["samples"]), row.get("cluster_sizes")))
    keys = [row["key"] for row in rows]
    values = np.array([[problem_score(row, metric) for metric in metrics] for row in rows])
    return {
        "format_version": FORMAT_VERSION,
        **dict(zip(metrics, values.mean(axis=0).tolist(), strict=True)),
        "intervals": dict(zip(metrics, bootstrap_interval(values, keys).T.tolist(), strict=True)),
        **facts,
        "problems": len(rows),
        **({"distinct_problems": len(set(keys))} if len(set(keys)) < len(keys) else {}),
        "samples": samples,
        "measured": how | {"problems_sha256": _sha256(keys), "sampling": sampling},
    }
