"""Show that scoring takes time in proportion to the rows and little memory, and that extraction is linear.

    python benchmarks/scoring.py [--problems 500] [--samples 256] [--format jsonl]

Times are CPU seconds of the command and its workers, so other work on the machine matters little.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from rewards import ANSWER_MODES, extract_answer
from rewards.maths.equivalence import compare

HOSTILE = [r"\boxed{", r"\boxed{1} ", "{", "\\", " ", "\n", "#", "*", "answer is ", "1", "1,", "1.", ",000", "or ", "$"]


def rows(problems: int, samples: int) -> Iterator[dict[str, str]]:
    """About 1,700 characters each, half of them right, with a problem's rows far apart. A tenth needs SymPy."""
    draw = random.Random(0)
    words = [f"w{index}" for index in range(300)]
    for _ in range(samples):
        for problem in range(problems):
            value = problem + 2 + draw.choice([0, 0, 0, 1, 2, 3])
            answer = rf"\sqrt{{{value**2}}}" if problem % 10 == 0 else str(value)
            start = 50 * draw.randrange(6)
            text = " ".join(draw.choices(words[start : start + 30], k=370))
            yield {
                "problem": f"Problem {problem}",
                "gold": str(problem + 2),
                "completion": rf"{text} \boxed{{{answer}}}",
            }


def write(path: Path, problems: int, samples: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows(problems, samples))), path)
        return
    with path.open("w") as file:
        if path.suffix == ".json":
            json.dump(list(rows(problems, samples)), file)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(problems, samples))


def score(path: Path) -> tuple[float, float]:
    """CPU seconds, and the peak resident gigabytes of the command and its workers together."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "evaluation", "score", str(path), "--out", str(path.parent / "out")]
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children()]))
        time.sleep(0.05)
    if process.returncode:
        sys.exit("scoring failed")
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, peak / 1e9


def hostile_seconds(characters: int) -> float:
    start = time.process_time()
    for piece in HOSTILE:
        for mode in ANSWER_MODES:
            if answer := extract_answer(piece * (characters // len(piece)), mode):
                compare(answer, "5")
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--problems", type=int, default=500)
    parser.add_argument("--samples", type=int, default=256)
    parser.add_argument("--format", choices=["jsonl", "json", "parquet"], default="jsonl")
    args = parser.parse_args()
    first = None
    for samples in (max(1, args.samples // 4), args.samples):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"samples.{args.format}"
            write(path, args.problems, samples)
            size = path.stat().st_size / 1e6
            seconds, gigabytes = score(path)
        first = first or seconds
        print(
            f"{args.problems} x {samples}: {size:.0f} MB, {seconds:.1f} s ({seconds / first:.2f}x), {gigabytes:.2f} GB"
        )
    print(f"hostile text, 4x as long: {hostile_seconds(400_000) / hostile_seconds(100_000):.2f}x the time")


if __name__ == "__main__":
    main()
