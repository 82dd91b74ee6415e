"""Decide whether completions are correct.

The maths grader asks a worker process only when a comparison takes algebra. A verifier always runs in one.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self

from rewards.errors import UserError, VerifierFailed
from rewards.maths.equivalence import compare
from rewards.maths.extract import MAX_ANSWER_CHARS, check_mode, extract_answer, gold_answer
from rewards.pool import VerifierPool, WorkerPool
from rewards.verifiers import Verifier

WORKERS = 2
TIMEOUT = 5.0


@dataclass(frozen=True)
class Verdict:
    answer: str | None
    correct: bool
    timed_out: bool = False


class Grader:
    """A Grader grades in the background. `timeout` is the CPU seconds that one comparison may take."""

    def __init__(
        self,
        answer: str = "marked",
        workers: int = WORKERS,
        timeout: float = TIMEOUT,
        verifiers: Mapping[str, Verifier] | None = None,
    ) -> None:
        """`verifiers` holds the functions that cannot be imported, under the names that `verify` will be given."""
        check_mode(answer)
        if workers < 1:
            raise UserError(f"the grader needs 1 or more workers, not {workers}")
        if not (math.isfinite(timeout) and 0 < timeout <= 3600):
            raise UserError(f"the grader's timeout must be above 0 and at most 3600 seconds, not {timeout}")
        self.answer = answer
        self._pool = WorkerPool(workers, timeout)
        self._limits, self._given = (workers, timeout), verifiers or {}
        self._verifier_pools: dict[str, VerifierPool] = {}

    def submit(self, completion: str, gold: str) -> Future[Verdict]:
        return _submit(self._pool, completion, gold, self.answer)

    def verify(self, verifier: str, completion: str, columns: Mapping[str, Any], row: str = "a row") -> Future[Verdict]:
        """Ask the named verifier for its verdict. If the verifier fails, the future's UserError names `row`."""
        if verifier not in self._verifier_pools:
            self._verifier_pools[verifier] = VerifierPool(*self._limits, verifier, self._given.get(verifier))

        def verdict(done: Future[Any]) -> Verdict:
            try:
                reply = done.result()
            except UserError as error:
                raise VerifierFailed(f"verifier {verifier} did not load: {error}") from None
            if isinstance(reply, str):
                raise VerifierFailed(f"verifier {verifier} failed on {row}: {reply}")
            if reply is None:
                return Verdict(extract_answer(completion, self.answer), False, timed_out=True)
            return Verdict(*reply)

        return _then(self._verifier_pools[verifier].verify(completion, self.answer, dict(columns)), verdict)

    def grade(self, completions: Sequence[str], golds: Sequence[str]) -> list[Verdict]:
        futures = [self.submit(completion, gold) for completion, gold in zip(completions, golds, strict=True)]
        return [future.result() for future in futures]

    def close(self) -> None:
        for pool in (self._pool, *self._verifier_pools.values()):
            pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def is_correct(completion: str, gold: str, answer: str = "marked") -> bool:
    """Say whether the final answer equals the gold. A time-out counts as wrong. Any thread may call this."""
    return _submit(_shared_pool, completion, gold, answer).result().correct


def _submit(pool: WorkerPool, completion: str, gold: str, mode: str) -> Future[Verdict]:
    gold = gold_answer(str(gold))
    if len(gold) > MAX_ANSWER_CHARS:
        raise UserError(f"a gold has {len(gold):,} characters and the limit is {MAX_ANSWER_CHARS:,}: {gold[:40]!r}...")
    answer = extract_answer(completion, mode)
    outcome = False if answer is None else compare(answer, gold, tolerant=True)
    if not isinstance(outcome, bool):
        return _then(pool.submit(outcome), lambda same: Verdict(answer, bool(same.result()), same.result() is None))
    settled: Future[Verdict] = Future()
    settled.set_result(Verdict(answer, outcome))
    return settled


def _then(reply: Future[Any], read: Callable[[Future[Any]], Verdict]) -> Future[Verdict]:
    """Return a future of what `read` makes of a worker's reply, once that has come."""
    verdict: Future[Verdict] = Future()
    verdict.set_running_or_notify_cancel()

    def finish(done: Future[Any]) -> None:
        try:
            verdict.set_result(read(done))
        except Exception as error:
            verdict.set_exception(error)

    reply.add_done_callback(finish)
    return verdict


def _renew_shared_pool() -> None:
    """Give a forked child, as in `datasets.map`, a pool of its own, since it inherits none of the threads."""
    global _shared_pool
    _shared_pool = WorkerPool(WORKERS, TIMEOUT)


_shared_pool = WorkerPool(WORKERS, TIMEOUT)
os.register_at_fork(after_in_child=_renew_shared_pool)
