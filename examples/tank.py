"""The tank puzzle, on which a model that is small enough for one CPU core needs a long chain of thought.

A tank holds 0 to 10 litres. Each of a row of jugs must in turn be poured in or drawn out, and the tank must neither
overflow nor run short. A short puzzle, and a solution that writes down the level after each move, look like this:

    c3 b8 a5 from 7
    c 3 in 10
    b 8 out 2
    a 5 in 7

`python examples/tank.py FOLDER` writes the puzzles, and a model with random weights. Its options are under `--help`.
"""

import argparse
import json
import random
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from string import ascii_letters
from typing import Any

CAPACITY, LARGEST_JUG = 10, 9
FEWEST_JUGS, MOST_JUGS = 20, 32
SLIPS = 0.08  # Where only one move is allowed, the demonstrations make the other this often.
SIZES = {"sft": 8_000, "train": 1_200, "test": 200}
END = "<|end|>"


def solved(completion: str, jugs: list[int], start: int) -> bool:
    """Check the moves, which are the words `in` and `out`. All other text is the model's own working."""
    moves, level = re.findall(r"\b(?:in|out)\b", completion), start
    if len(moves) != len(jugs):
        return False
    for jug, move in zip(jugs, moves, strict=True):
        level += jug if move == "in" else -jug
        if not 0 <= level <= CAPACITY:
            return False
    return True


def puzzles(seed: str) -> Iterator[dict[str, Any]]:
    """Yield puzzles without end, each with an attempt. The jugs come from a random walk, so a solution exists."""
    draw = random.Random(seed)
    while True:
        start = level = draw.randint(0, CAPACITY)
        jugs = {}
        for label in reversed(ascii_letters[: draw.randint(FEWEST_JUGS, MOST_JUGS)]):
            after = draw.choice([to for to in range(CAPACITY + 1) if 0 < abs(to - level) <= LARGEST_JUG])
            jugs[label], level = abs(after - level), after
        steps = list(attempt(jugs, start, draw))
        yield {
            "problem": "".join(f" {label}{jug}" for label, jug in jugs.items()) + f" from {start}\n",
            "completion": "\n".join(f"{move} {level}" for move, level in steps),
            "direct": "\n".join(move for move, _ in steps),  # This is the same attempt without its working.
            "jugs": list(jugs.values()),
            "start": start,
        }


def attempt(jugs: dict[str, int], level: int, draw: random.Random) -> Iterator[tuple[str, int]]:
    """Yield each move of a careless solver, and the level after it. This solver never looks at the jugs to come."""
    for label, jug in jugs.items():
        weights = [1 - SLIPS if 0 <= level + change <= CAPACITY else SLIPS for change in (jug, -jug)]
        (change,) = draw.choices((jug, -jug), weights)
        level = min(max(level + change, 0), CAPACITY)
        yield f"{label} {jug} {'in' if change > 0 else 'out'}", level


def write_blank_model(folder: Path) -> None:
    """Save a Qwen3 with random weights. Its tokenizer has a token for each byte, and for each word of the puzzles."""
    import torch
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

    words = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(r" ?[a-zA-Z][0-9]| ?(?:in|out|from)| [0-9]+|\n"), "isolated")
    words.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    words.decoder = decoders.ByteLevel()
    texts = [row["problem"] + row["completion"] for row in islice(puzzles("tokenizer"), 2000)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    words.train_from_iterator(
        texts, trainers.BpeTrainer(special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=END, pad_token=END)
    tokenizer.save_pretrained(folder)
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=512,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write the tank puzzles, and a model with random weights.")
    parser.add_argument("folder", type=Path, help="where to write sft.jsonl, train.jsonl, test.jsonl and blank/")
    folder = parser.parse_args().folder
    write_blank_model(folder / "blank")
    for name, size in SIZES.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in islice(puzzles(name), size)))
