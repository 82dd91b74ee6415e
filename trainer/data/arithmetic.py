"""Generate word problems that are easy enough for a very small model to learn in minutes."""

import random
from itertools import combinations_with_replacement
from typing import Any

SPLITS = ("train", "test")
LARGEST = 60
TEMPLATES = {
    "+": (
        "Tom has {a} apples and buys {b} more. How many does he have now?",
        "A box holds {a} red and {b} blue pens. How many pens are there?",
        "Mia read {a} pages, then {b} more. How many pages did she read?",
    ),
    "-": (
        "Tom has {a} apples and eats {b}. How many are left?",
        "A box holds {a} pens and {b} are taken out. How many are left?",
        "Mia had {a} coins and spent {b}. How many does she have now?",
    ),
}


def generate(split: str) -> list[dict[str, Any]]:
    """Make a sum and a difference for each pair of operands. A pair lies in only one split, in whichever order."""
    draw = random.Random(0)
    pairs = list(combinations_with_replacement(range(2, LARGEST + 1), 2))
    draw.shuffle(pairs)
    held_out = len(pairs) // 10
    rows = []
    for low, high in pairs[:held_out] if split == "test" else pairs[held_out:]:
        first, second = draw.sample([low, high], 2)
        for a, sign, b, answer in ((first, "+", second, low + high), (high, "-", low, high - low)):
            rows.append(
                {
                    "id": f"{a}{sign}{b}",
                    "problem": draw.choice(TEMPLATES[sign]).format(a=a, b=b),
                    "answer": str(answer),
                    "solution": f"{a} {sign} {b} = \\boxed{{{answer}}}",
                    "subject": "addition" if sign == "+" else "subtraction",
                }
            )
    draw.shuffle(rows)
    return rows
