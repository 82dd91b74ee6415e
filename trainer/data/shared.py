"""Find the problems that the training data shares with an evaluation, and leave them out of training."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from os.path import commonprefix

from evaluation.files.json_text import as_json
from rewards.errors import UserError
from rewards.maths.equivalence import compare
from trainer.types import Problem

log = logging.getLogger(__name__)

Text = tuple[str, ...]  # A text is the pieces of a problem, without spaces and in lower case.
# A problem can begin or end within a longer text at a line's end, after a sentence, or before a capital letter.
CUT = re.compile(r"\n|(?<=[.?!:])\s|(?<=[。？！：])|\s(?=[A-Z])")
BETWEEN_DIGITS = re.compile(r"(?<=\d)\s+(?=\d)")  # Only here does spacing change the meaning.
SHORTEST_PART = 8  # A problem with fewer characters than this counts only where it is the whole text.
SHORTEST_CORE = 40  # Without its set's instruction, a problem needs this many characters to be identified.


def leave_out(
    train: Sequence[Problem], held_out: Sequence[Problem], keep: bool = False, by_columns: bool = False
) -> tuple[set[int], set[int]]:
    """Return the positions of the training problems to leave out, and of the held-out ones that are among them."""
    trained, shared = find_shared(train, held_out, by_columns)
    if by_columns and len(trained) == len(train):  # The environment makes its problems from their seeds alone.
        return set(), set()
    if shared:
        found = f"{len(shared)} of the {len(held_out)} evaluation problems"
        if keep:
            log.warning("%s are also trained on, since train.keep_shared is true", found)
        elif len(trained) == len(train):
            raise UserError(
                f"every training problem is also an evaluation problem, such as {train[0].id}; evaluate on other "
                "problems, or set train.keep_shared=true to measure what the model was trained on"
            )
        else:
            log.info("%s are in the training data, so training leaves out %d of its rows", found, len(trained))
    return set() if keep else trained, shared


def refuse_shown(shots: Sequence[Problem], held_out: Sequence[Problem], keep: bool) -> None:
    """Refuse a worked example that is an evaluation problem, since that problem's prompt would show its answer."""
    if shots and not keep and (shown := find_shared(shots, held_out)[0]):
        raise UserError(
            f"the worked example {shots[min(shown)].id} of prompt=few_shot is also an evaluation problem; remove it "
            "from one of the sets, or set train.keep_shared=true"
        )


def shared_facts(count: int, trained_on: bool) -> dict[str, int]:
    """Return the counts that the run's record keeps."""
    return {"shared_problems": count, "eval_problems_trained_on": count if trained_on else 0}


def find_shared(
    train: Sequence[Problem], held_out: Sequence[Problem], by_columns: bool = False
) -> tuple[set[int], set[int]]:
    """Return the positions, in each set, of the problems that the other set has too.

    Spacing and letter case do not matter, and neither does an instruction before or after the problem. `by_columns`
    is for an environment, which makes its problem from the whole row.
    """
    if not held_out:
        return set(), set()
    by_columns = by_columns or any(_has_one_prompt(one) for one in (train, held_out))
    ours, theirs = ([_text(problem, by_columns) for problem in problems] for problems in (train, held_out))
    pairs = [*_within(_cores(theirs), ours), *((one, other) for other, one in _within(ours, theirs))]

    def asks_more(test: int, row: int) -> bool:
        """Say whether the text around the problem in one row changes its answer, and so is no mere instruction."""
        first, second = held_out[test], train[row]
        surrounded = theirs[test] != ours[row] or _turns(first, "system") != _turns(second, "system")
        return surrounded and bool(first.gold and second.gold) and compare(first.gold, second.gold) is False

    pairs = [pair for pair in pairs if not asks_more(*pair)]
    return {position for _, position in pairs}, {position for position, _ in pairs}


def _turns(problem: Problem, role: str) -> list[str]:
    return [message["content"] for message in problem.messages or () if message["role"] == role]


def _has_one_prompt(problems: Sequence[Problem]) -> bool:
    """Say whether all the rows ask the same, so that their system turns or other columns must hold the problem."""
    return len(problems) > 1 and all(problem.text == problems[0].text for problem in problems)


def _text(problem: Problem, by_columns: bool) -> Text:
    asked = _turns(problem, "user") or [problem.text]
    if by_columns:
        return (json.dumps([asked, as_json(problem.columns)], sort_keys=True),)
    pieces = "".join(CUT.sub("\0", BETWEEN_DIGITS.sub("_", "\n".join(asked))).casefold().split()).split("\0")
    return tuple(filter(None, pieces))


def _cores(texts: list[Text]) -> list[Text]:
    """Take off the pieces with which all the texts begin or end, since the other set may have another instruction."""
    if len(set(texts)) < 2:
        return texts
    start, end = len(commonprefix(texts)), len(commonprefix([text[::-1] for text in texts]))
    cores = (text[start : len(text) - end] for text in texts)
    return [core if sum(map(len, core)) >= SHORTEST_CORE else text for core, text in zip(cores, texts, strict=True)]


def _within(parts: list[Text], wholes: list[Text]) -> Iterator[tuple[int, int]]:
    """Pair the positions of texts in `parts` with those of the texts in `wholes` that hold them as a run of pieces."""
    positions, lengths = defaultdict(list), defaultdict(set)
    for position, text in enumerate(map("".join, parts)):
        positions[text].append(position)
        if len(text) >= SHORTEST_PART:
            lengths[text[:SHORTEST_PART]].add(len(text))
    for position, pieces in enumerate(wholes):
        text, cuts = "".join(pieces), {0, *accumulate(map(len, pieces))}
        runs = {
            text[start : start + length]
            for start in cuts
            for length in lengths.get(text[start : start + SHORTEST_PART], ())
            if start + length in cuts
        }
        yield from ((part, position) for run in runs | {text} for part in positions.get(run, ()))
