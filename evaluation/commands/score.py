"""The `score` command: grade anybody's samples, and write a folder of results."""

import argparse
import json
import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from tqdm import tqdm

from evaluation.files.json_text import as_json
from evaluation.files.records import USUAL_COLUMNS, read_samples
from evaluation.files.runs import Row
from evaluation.files.shards import find_shards
from evaluation.files.writing import atomic_writer, check_replaceable, is_page, record_with, rows_with, write_json
from evaluation.metrics.clusters import EMBEDDER, SIMILARITIES, Embedder, check_similarity
from evaluation.metrics.results import summarise
from evaluation.pages.text import print_table
from evaluation.report import write_report
from rewards import ANSWER_MODES, Grader, Verdict
from rewards.errors import UserError
from rewards.grade import TIMEOUT, WORKERS
from rewards.user_code.loading import resolve
from rewards.verifiers import MATHS

log = logging.getLogger(__name__)

IN_FLIGHT = 256  # This many samples keep the workers busy, and fit in memory even at the largest size.
OUTPUTS = {
    "samples.jsonl": rows_with("problem_id", "problem", "gold", "completion", "answer", "correct", "timed_out"),
    "problems.jsonl": rows_with("problem_id", "key", "samples", "correct", "cluster_sizes"),
    "results.json": record_with("Pass@1", "intervals", "measured"),
    "report.html": is_page,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="samples: a file, a folder or a quoted pattern")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder to write")
    parser.add_argument("--answer", choices=ANSWER_MODES, default="marked", help="where the answer is (%(default)s)")
    parser.add_argument("--verifier", metavar="PATH", help="fn(completion, **columns) -> bool, in place of the grader")
    parser.add_argument("--similarity", choices=SIMILARITIES, default="counts", help="for UCC (%(default)s)")
    parser.add_argument("--embedder", metavar="MODEL", help=f"for --similarity embedding ({EMBEDDER})")
    parser.add_argument("--threshold", type=float, default=0.9, help="solutions this similar are one (%(default)s)")
    for role, usual in USUAL_COLUMNS.items():
        parser.add_argument(f"--{role}-column", metavar="NAME", help=f"if it is none of {', '.join(usual)}")
    parser.add_argument("--skip-invalid", action="store_true", help="leave out, and count, rows that are refused")
    parser.add_argument("--workers", type=int, default=WORKERS, help="grading processes (%(default)s)")
    parser.add_argument("--timeout", type=float, default=TIMEOUT, help="CPU seconds for a verdict (%(default)s)")


def run(args: argparse.Namespace) -> None:
    source, out = args.file.expanduser(), args.out.expanduser()
    samples_file = out / "samples.jsonl"
    chosen = {role: getattr(args, f"{role}_column") for role in USUAL_COLUMNS}
    check_similarity(args.similarity, args.threshold)
    _check_folder(out, [source, *find_shards(source)])
    if args.embedder and args.similarity != "embedding":
        raise UserError("--embedder is read only with --similarity embedding; add that, or leave it out")
    embedder = Embedder(args.embedder or EMBEDDER) if args.similarity == "embedding" else None
    verifier = None if args.verifier == MATHS else args.verifier
    if verifier is not None:
        resolve(verifier, "--verifier")
    read = partial(read_samples, source, chosen, skip_invalid=args.skip_invalid, verifier=args.verifier)
    with Grader(args.answer, args.workers, args.timeout) as grader:
        # Reading is cheap beside grading, so a bad last row is refused before any work is done.
        counts = Counter(sample["problem_id"] for sample in read())
        fewest, most = min(counts.values()), max(counts.values())
        if fewest < most:
            log.warning("problems have %d to %d samples each, so k goes up to %d", fewest, most, fewest)
        out.mkdir(parents=True, exist_ok=True)
        graded = _graded(_quietly(read()), grader, verifier)
        with atomic_writer(samples_file) as file:
            for sample in tqdm(graded, "grading", counts.total(), leave=False, unit=" samples", disable=None):
                file.write(json.dumps(as_json(sample) if verifier else sample) + "\n")
    results = summarise(
        samples_file,
        answer=args.answer,
        similarity=args.similarity,
        threshold=args.threshold,
        embedder=embedder,
        maths=verifier is None,
        verifier=verifier,
        workers=args.workers,
        timeout=args.timeout,
    )
    write_json(out / "results.json", results | {"samples_file": samples_file.name})
    print_table(results)
    if results["unanswered"] > 0.5 and args.answer != "last_number" and verifier is None:
        log.warning("most completions have no %s answer; try --answer last_number", args.answer)
    print(f"Report: {write_report(out)}")


def _check_folder(out: Path, sources: list[Path]) -> None:
    """Allow the output to replace an earlier score, but not the input, a run or somebody else's files."""
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file; name a folder")
    written = {out.resolve(), *((out / name).resolve() for name in OUTPUTS)}
    if lost := [source for source in sources if source.resolve() in written]:
        raise UserError(f"--out {out} would overwrite {lost[0]}; name another folder")
    is_evaluation_of_a_run = out.name.startswith("step-") and (out.resolve().parent.parent / "metrics.jsonl").exists()
    if is_evaluation_of_a_run or (out / "config.yaml").exists():
        raise UserError(f"--out {out} belongs to a run; name another folder")
    check_replaceable({out / name: test for name, test in OUTPUTS.items()}, "name another folder with --out")


def _quietly(samples: Iterable[Row]) -> Iterator[Row]:
    """Read the samples a second time, without repeating the warnings of the first reading."""
    readers = logging.getLogger("evaluation")
    level = readers.level
    readers.setLevel(logging.ERROR)
    try:
        yield from samples
    finally:
        readers.setLevel(level)


def _graded(samples: Iterable[Row], grader: Grader, verifier: str | None) -> Iterator[Row]:
    """Yield the samples with their verdicts, in their own order."""
    waiting: deque[tuple[Row, Future[Verdict]]] = deque()

    def oldest() -> Row:
        sample, future = waiting.popleft()
        return sample | vars(future.result())

    for sample in samples:
        if verifier:
            asked = grader.verify(verifier, sample["completion"], sample["columns"], f"problem {sample['problem_id']}")
        else:
            asked = grader.submit(sample["completion"], sample["gold"])
        waiting.append((sample, asked))
        if len(waiting) > IN_FLIGHT:
            yield oldest()
    while waiting:
        yield oldest()
