"""Choose the samples that a page shows. However large the evaluation is, only a few are held in memory."""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest

from evaluation.files.runs import Evaluation, Item, Row, read_lines

MAX_PROBLEMS = 100
SAMPLES_AFTER, SAMPLES_BEFORE = 4, 2  # A problem is shown with this many samples from after and before training.


def choose_samples(after: Evaluation, before: Evaluation | None) -> list[Row]:
    """Choose problems evenly through the set. Each has its `score`, and its samples from `after` and `before`."""

    def score(row: Row) -> str:
        return f"{row['reward']:.3g}" if after.is_reward else f"{row['correct']}/{row['samples']}"

    items, count = list(after.items), min(len(after.items), MAX_PROBLEMS)
    items = [items[index * len(items) // count] for index in range(count)]
    early, problems = _pick(before, items, SAMPLES_BEFORE) if before else {}, []
    for item, samples in _pick(after, items, SAMPLES_AFTER).items():
        scores = [score(one.items[item]) for one in (before, after) if one and item in one.items]
        problems.append({"score": " → ".join(scores), "after": samples, "before": early.get(item, [])})
    return problems


def _pick(evaluation: Evaluation, items: list[Item], limit: int) -> dict[Item, list[Row]]:
    """Pick samples of each problem: the best and the worst by reward, or else correct and wrong ones in turn."""
    if not evaluation.samples_file.exists():
        return {}
    wanted = {evaluation.items[item]["problem_id"]: item for item in items if item in evaluation.items}
    kept: dict[tuple[str, bool], list[Row]] = defaultdict(list)
    for row in read_lines(evaluation.samples_file):
        if row["problem_id"] not in wanted or (evaluation.is_reward and row["reward"] is None):
            continue
        rows = kept[row["problem_id"], evaluation.is_reward or bool(row["correct"])]
        rows.append(row)
        if evaluation.is_reward:
            rows.sort(key=lambda one: -one["reward"])
        if len(rows) > limit:
            del rows[limit // 2 if evaluation.is_reward else -1]
    return {
        item: [row for pair in zip_longest(kept[name, True], kept[name, False]) for row in pair if row][:limit]
        for name, item in wanted.items()
    }


def problem_texts(evaluation: Evaluation) -> dict[str, str]:
    """Give the start and the end of each problem, by id. There are none if samples.jsonl was deleted to save space."""
    if parts := evaluation.parts:
        return {f"{label}/{id}": text for label, part in parts.items() for id, text in problem_texts(part).items()}
    if evaluation.is_nll or not evaluation.samples_file.exists():
        return {}
    return {row["problem_id"]: clip(row.get("problem") or "", 240) for row in read_lines(evaluation.samples_file)}


def clip(text: str, limit: int) -> str:
    """Shorten a text from its middle, since the end of a completion holds its answer."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [… {len(text) - limit:,} characters left out …] {text[-limit // 2 :]}"


def transcript_text(messages: Sequence[Row]) -> str:
    """Write an episode's turns as plain text, for pages and logs."""
    lines = []
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        made = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
        lines.append(f"[{message['role']}] " + " ".join(filter(None, [message["content"], *made])))
    return "\n".join(lines)
