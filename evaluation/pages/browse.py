"""Choose the samples that a page shows. However large the evaluation, the choice is small."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest

from evaluation.files.runs import Evaluation, Row, read_lines
from evaluation.pages.transcripts import transcript_text

MAX_PROBLEMS = 100
SAMPLES_AFTER, SAMPLES_BEFORE = 4, 2  # for each problem
MAX_CHARACTERS = 3000


@dataclass(frozen=True)
class Sample:
    when: str
    text: str
    answer: str | None
    correct: bool
    truncated: bool
    reward: str | None = None  # shown in place of the verdict, where nothing counts as correct


@dataclass(frozen=True)
class Shown:
    """A problem and a few of its samples."""

    id: str
    text: str
    gold: str
    score: str
    samples: list[Sample]


def choose_samples(after: Evaluation, before: Evaluation | None) -> list[Shown]:
    """Problems spread evenly through the set, each with correct and wrong samples where it has both."""
    keys = list(after.items)
    count = min(len(keys), MAX_PROBLEMS)
    keys = [keys[i * len(keys) // count] for i in range(count)]
    late = _pick(after, keys, SAMPLES_AFTER)
    early = _pick(before, keys, SAMPLES_BEFORE) if before else {}
    shown = []
    for key, rows in late.items():
        samples = [_sample(row, "after training" if before else "") for row in rows]
        samples += [_sample(row, "before training") for row in early.get(key, [])]
        counts = [one.items[key] for one in (before, after) if one and key in one.items]
        score = " → ".join(
            f"{c['reward']:.3g}" if after.is_reward else f"{c['correct']}/{c['samples']}" for c in counts
        )
        name, text, gold = str(rows[0]["problem_id"]), rows[0]["problem"], rows[0]["gold"]
        shown.append(Shown(clip(name, 200), clip(text or name, MAX_CHARACTERS), clip(gold, 200), score, samples))
    return shown


def problem_texts(evaluation: Evaluation) -> dict[str, str]:
    """The start and end of each problem, by id. Empty when samples.jsonl was deleted to save space."""
    if parts := evaluation.parts:
        return {f"{label}/{id}": text for label, part in parts.items() for id, text in problem_texts(part).items()}
    rows = read_lines(evaluation.samples_file) if evaluation.samples_file.exists() else ()
    return {row["problem_id"]: clip(row.get("problem") or "", 240) for row in rows}


def clip(text: str, limit: int) -> str:
    """Cut from the middle, and say so: the end of a completion holds its answer."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [… {len(text) - limit:,} characters left out …] {text[-limit // 2 :]}"


def _pick(evaluation: Evaluation, keys: list[tuple[str, int]], limit: int) -> dict[tuple[str, int], list[Row]]:
    if not evaluation.samples_file.exists():
        return {}
    wanted = {evaluation.items[key]["problem_id"]: key for key in keys if key in evaluation.items}
    if evaluation.is_reward:
        ends: dict[tuple[str, int], list[Row]] = {key: [] for key in wanted.values()}
        for row in read_lines(evaluation.samples_file):
            if row["problem_id"] in wanted and row["reward"] is not None:
                (rows := ends[wanted[row["problem_id"]]]).append(row)
                rows.sort(key=lambda one: -one["reward"])
                if len(rows) > limit:
                    del rows[limit // 2]
        return ends
    kept: dict[tuple[str, bool], list[Row]] = defaultdict(list)
    for row in read_lines(evaluation.samples_file):
        if row["problem_id"] in wanted and len(rows := kept[row["problem_id"], bool(row["correct"])]) < limit:
            rows.append(row)
    return {
        key: [row for pair in zip_longest(kept[name, True], kept[name, False]) for row in pair if row][:limit]
        for name, key in wanted.items()
    }


def _sample(row: Row, when: str) -> Sample:
    answer = None if row.get("answer") is None else clip(row["answer"], 200)
    text = transcript_text(row["transcript"]) if "transcript" in row else row["completion"]
    reward = f"{row['reward']:.3g}" if "reward" in row else None
    return Sample(when, clip(text, MAX_CHARACTERS), answer, row["correct"], bool(row.get("truncated")), reward)
