"""Time and memory at ten times the work, and memory over a long run: `python -m benchmarks.scaling`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

import transformers

from benchmarks.measure import GIB, run_job
from benchmarks.workloads import WORKLOADS, Job, render

# Small enough that even the smaller job fills them.
BUDGETS: dict[str, object] = {"hardware.cache_gb": 0.125, "train.micro_batch_tokens": 512}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, help="a folder of JSONL files to use in place of the Hub's sets")
    parser.add_argument("--long-run", type=int, metavar="STEPS", help="instead, follow memory over this many steps")
    options = parser.parse_args()

    transformers.utils.logging.disable_progress_bar()
    prompts, golds, _ = render(WORKLOADS["C"], options.model, options.data)
    train = Job("tether", options.model, prompts[:2], golds[:2], samples=8, new_tokens=16, steps=4, settings=BUDGETS)
    if options.long_run:
        steps = run_job(replace(train, samples=2, new_tokens=4, steps=options.long_run)).steps
        for start in range(0, len(steps), quarter := -(-len(steps) // 4)):
            highest = max(step["rss"] for step in steps[start : start + quarter])
            print(f"steps from {start + 2}: at most {highest / GIB:.3f} GiB resident after sampling")
        return

    evaluate = replace(train, engine="tether_evaluate", samples=16)
    pairs = {
        "2 → 20 prompts a step": (train, replace(train, prompts=prompts[:2] * 10, golds=golds[:2] * 10)),
        "16 → 160 samples a problem": (evaluate, replace(evaluate, samples=160)),
    }
    # Numbered, so that the copies are as long as the originals and yet share nothing.
    for name, jobs in pairs.items():
        short, long = (replace(j, prompts=[f"{n:02}{p}" for n, p in enumerate(j.prompts)]) for j in jobs)
        small, large = run_job(short), run_job(long)
        small += run_job(short)  # on both sides, as the machine's speed drifts
        print(
            f"{name}: {small.mean('seconds'):.1f} → {large.mean('seconds'):.1f} s "
            f"({large.mean('seconds') / small.mean('seconds'):.1f} times), "
            f"{small.peak_bytes / GIB:.2f} → {large.peak_bytes / GIB:.2f} GiB",
            flush=True,
        )


if __name__ == "__main__":
    main()
