"""Generate word problems whose numbers are too long for a small model to work out, and chats for a warm start."""

import random
from typing import Any

SPLITS = {"demonstrations": 96, "train": 2000, "validation": 200, "test": 200}  # Each split has this many rows.
FIRST, SECOND = range(1000, 10000), range(100, 1000)
STORIES = (
    ("+", "Tom has {a} coins and finds {b} more. How many now?"),
    ("+", "A farm has {a} hens and {b} ducks. How many birds?"),
    ("-", "Tom has {a} coins and spends {b}. How many are left?"),
    ("-", "Of {a} seats, {b} are taken. How many are free?"),
    ("*", "{a} boxes hold {b} pens each. How many pens?"),
    ("*", "A hall has {a} rows of {b} seats. How many seats?"),
)
SUBJECTS = {"+": "addition", "-": "subtraction", "*": "multiplication"}


def generate(split: str) -> list[dict[str, Any]]:
    """Make the split's rows. No pair of numbers is in two rows, of one split or of two."""
    draw = random.Random(0)
    pairs = draw.sample(range(len(FIRST) * len(SECOND)), sum(SPLITS.values()))
    start = sum(list(SPLITS.values())[: list(SPLITS).index(split)])
    rows: list[dict[str, Any]] = []
    for number, pair in enumerate(pairs[start : start + SPLITS[split]]):
        a, b = FIRST[pair // len(SECOND)], SECOND[pair % len(SECOND)]
        sign, story = STORIES[number % len(STORIES)]
        problem, answer = story.format(a=a, b=b), str({"+": a + b, "-": a - b, "*": a * b}[sign])
        if split == "demonstrations":
            # Half of the chats answer without a call, so that only a reward tells the model which form works.
            turns = _call(f"{a}{sign}{b}", answer) if number // len(STORIES) % 2 else []
            asked, answered = {"role": "user", "content": problem}, {"role": "assistant", "content": answer}
            rows.append({"messages": [asked, *turns, answered]})
        else:
            rows.append({"problem": problem, "answer": answer, "subject": SUBJECTS[sign]})
    return rows


def _call(expression: str, answer: str) -> list[dict[str, Any]]:
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculator", "content": answer},
    ]
