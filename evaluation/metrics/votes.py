"""Group equivalent answers, so that they vote together in Maj@k."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from decimal import Decimal

from evaluation.metrics.at_k import Votes
from evaluation.metrics.estimate import estimate, surely_differ
from rewards.maths.equivalence import compare, standalone
from rewards.maths.sketch import MARGIN, of_values
from rewards.maths.units import letters
from rewards.maths.values import value
from rewards.pool import WorkerPool
from rewards.tasks.countdown import meaning
from rewards.verifiers import COUNTDOWN, GYM

FEW = 8  # Up to this many answers, comparing every pair is quicker than sketching each.
_DECIMAL = re.compile(r"[-+]?[0-9]+(?:\.[0-9]+)?")
_FRACTION = re.compile(r"-?[0-9]{1,99}|\\frac\{-?[0-9]{1,99}\}\{[1-9][0-9]{0,99}\}")
_TOKEN = re.compile(r"\w+|[^\w \t]")


def in_one_spelling(answers: Counter[tuple[str, bool]], verifier: str | None) -> Counter[tuple[str, bool]]:
    """Give one spelling to the answers that mean the same under the Countdown or the reasoning-gym verifier."""
    if verifier not in (COUNTDOWN, GYM):
        return answers
    firsts: dict[Hashable, tuple[str, bool]] = {}
    merged: Counter[tuple[str, bool]] = Counter()
    for (answer, correct), count in sorted(answers.items()):
        same = meaning(answer) if verifier == COUNTDOWN else _unspaced(answer)
        merged[firsts.setdefault((same, correct), (answer, correct))] += count  # A scorer may accept 4 and not 4.0.
    return merged


def _unspaced(answer: str) -> Hashable:
    return Decimal(answer) if _DECIMAL.fullmatch(answer) else tuple(_TOKEN.findall(answer))


def count_votes(answers: Counter[tuple[str, bool]], pool: WorkerPool | None) -> Votes:
    """Group the answers to one problem that mean the same. `answers` counts each pair of an answer and its verdict.

    The commonest answer that is left takes in all that the maths grader would accept for it, so the gold has no say.
    Without a `pool` for the algebra, only equal texts are the same.
    """
    samples: Counter[str] = Counter()
    for (answer, _), count in answers.items():
        samples[answer] += count
    order = sorted(samples, key=lambda answer: (-samples[answer], answer))
    matcher, left, votes = _Matcher(order, pool) if pool else None, set(order), []
    for first in order:
        if first in left:
            left.remove(first)
            members = [first, *(matcher.same_as(first, left) if matcher else [])]
            left.difference_update(members)
            votes.append((sum(samples[one] for one in members), sum(answers[one, True] for one in members)))
    return sorted(votes, reverse=True)


class _Matcher:
    """Finds the answers that mean the same as a given one.

    A sketch is one number that sums up an expression. Only answers whose sketches are close need the algebra.
    """

    def __init__(self, answers: list[str], pool: WorkerPool) -> None:
        self.pool, self.is_many = pool, len(answers) > FEW
        # The sketch of a piece of LaTeX is None if it is unknown, and False if the LaTeX does not parse.
        self.sketches: dict[str, float | bool | None] = {}
        # An answer that can be read by itself has a spelling and LaTeX, and is indexed by both. Others are `unsorted`.
        self.read = {answer: read for answer in answers if self.is_many and (read := standalone(answer))}
        self._sketch(latex for _, latex in self.read.values())
        self.read = {answer: read for answer, read in self.read.items() if self.sketches[read[1]] is not None}
        self.unsorted = set(answers) - self.read.keys()
        self.by_spelling: defaultdict[str, set[str]] = defaultdict(set)
        for answer, (spelling, _) in self.read.items():
            self.by_spelling[spelling].add(answer)
        sketched = ((self.sketches[latex], answer) for answer, (_, latex) in self.read.items())
        self.by_sketch = sorted((sketch, answer) for sketch, answer in sketched if isinstance(sketch, float))

    def same_as(self, first: str, left: set[str]) -> list[str]:
        outcomes = {answer: _compare(answer, first) for answer in self._candidates(first, left)}
        if self.is_many:
            self._sketch(latex for one in outcomes.values() if isinstance(one, tuple) for latex in one)
        asked = {answer: self._ask(one) if isinstance(one, tuple) else one for answer, one in outcomes.items()}
        # A worker that runs out of time gives None, which counts as a difference.
        return [answer for answer, one in asked.items() if (one.result() if isinstance(one, Future) else one)]

    def _candidates(self, first: str, left: set[str]) -> set[str]:
        if first not in self.read:
            return left
        spelling, latex = self.read[first]
        found = self.unsorted | self.by_spelling[spelling]
        if isinstance(sketch := self.sketches[latex], float):
            low = bisect_left(self.by_sketch, sketch - MARGIN, key=lambda entry: entry[0])
            high = bisect_right(self.by_sketch, sketch + MARGIN, key=lambda entry: entry[0])
            found.update(answer for _, answer in self.by_sketch[low:high])
        return found & left

    def _ask(self, pair: tuple[str, str]) -> bool | Future[bool | None]:
        ours, theirs = map(self.sketches.get, pair)
        are_apart = ours is not None and theirs is not None and abs(ours - theirs) > MARGIN
        if are_apart or ours is False or theirs is False:
            return False
        return self.pool.submit(pair)

    def _sketch(self, texts: Iterable[str]) -> None:
        """Sketch simple expressions here, and the rest in a worker. A c may be an arbitrary constant, so it is hard."""
        asked = {}
        for text in set(texts) - self.sketches.keys():
            quick = None if "c" in letters(text) else estimate(text)
            if _FRACTION.fullmatch(text):  # It may be too large for an estimate.
                quick = complex(value(text) or 0)
            if quick is None:
                asked[text] = self.pool.submit((text, ""))
            else:
                self.sketches[text] = of_values([quick])
        self.sketches |= {text: reply.result() for text, reply in asked.items()}


def _compare(answer: str, other: str) -> bool | tuple[str, str]:
    """Compare two answers as the grader does, but settle whole numbers and clear differences without algebra."""
    if (both := answer + other).isascii() and both.isdigit():
        return answer.lstrip("0") == other.lstrip("0")
    outcome = compare(answer, other)
    return False if isinstance(outcome, tuple) and surely_differ(*outcome) else outcome
