"""From rewarded samples to problems.jsonl and a summary, for a set on which nothing counts as correct."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from evaluation.files.runs import Row, read_lines
from evaluation.metrics.pass_at_k import bootstrap_interval
from evaluation.metrics.results import FORMAT_VERSION, REWARD, atomic_writer, keys_sha256, sample_key


def summarise_rewards(samples_file: Path, *, sampling: dict[str, Any], reward: dict[str, Any]) -> Row | None:
    """The mean over problems of their mean rewards. Samples without one are left out; None if all are."""
    problems: dict[str, Row] = {}
    totals: dict[str, list[float]] = defaultdict(list)
    parts: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    counts: Counter[str] = Counter()
    sound: set[str] = set()  # the problems with an episode in which the environment did not fail
    for row in read_lines(samples_file):
        counts.update(samples=1, truncated=int(row["truncated"]), unscored=int(row["reward"] is None))
        counts.update(failed=int("failure" in row))
        name = row["problem_id"]
        if row["reward"] is None:
            continue
        if name not in problems:
            labels: Row = {label: row[label] for label in ("subject", "level") if label in row}
            problems[name] = {"problem_id": name, "key": sample_key(row), **labels}
        totals[name].append(row["reward"])
        if not row.get("failure"):
            sound.add(name)
        for function, value in row["reward_parts"].items():
            if value is not None:
                parts[function][name].append(value)
    if not problems:
        return None
    lowest = min(map(min, totals.values()))
    for name in totals.keys() - sound:  # Its own group has no reward that a failure could be held below.
        totals[name] = [lowest] * len(totals[name])
    rows = [row | {"samples": len(totals[name]), "reward": fmean(totals[name])} for name, row in problems.items()]
    with atomic_writer(samples_file.with_name("problems.jsonl")) as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    rows.sort(key=lambda row: (row["key"], row["reward"]))
    keys, values = [row["key"] for row in rows], np.array([[row["reward"]] for row in rows])
    return {
        "format_version": FORMAT_VERSION,
        REWARD: float(values.mean()),
        "intervals": {REWARD: bootstrap_interval(values, keys)[:, 0].tolist()},
        "reward_parts": {function: fmean(map(fmean, each.values())) for function, each in parts.items()},
        "truncated": counts["truncated"] / counts["samples"],
        "unscored": counts["unscored"] / counts["samples"],
        **({"failed": counts["failed"] / counts["samples"]} if counts["failed"] else {}),
        "problems": len(rows),
        **({"distinct_problems": len(set(keys))} if len(set(keys)) < len(keys) else {}),
        "samples": counts["samples"],
        "measured": {"reward": reward, "problems_sha256": keys_sha256(keys), "sampling": sampling},
    }
