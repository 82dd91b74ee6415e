"""What it costs to keep the rollouts of one step of the default recipe's size: `python -m benchmarks.rollouts`."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from evaluation.files.rollouts import step_file
from rewards import Verdict
from trainer.collect.rollout import Rollout
from trainer.data.curriculum import Stage
from trainer.runs.rollouts import RolloutWriter, as_table
from trainer.types import Completion, Group, Problem

PROMPTS, GROUP, TOKENS, VOCABULARY, REPEATS = 128, 8, 800, 151_936, 7


def synthetic_rollout() -> Rollout:
    """Draw ids from Zipf's law, and give each id a short word. Real text repeats phrases, and so packs better."""
    draw, groups = np.random.default_rng(0), []
    for number in range(PROMPTS):
        rows = (draw.zipf(1.2, (GROUP, TOKENS)) % VOCABULARY).tolist()
        completions = [Completion(tuple(rows[0][:100]), ids) for ids in rows]
        texts, rewards = [" ".join(f"{one:x}" for one in ids) for ids in rows], draw.random(GROUP).tolist()
        problem, verdicts = Problem(str(number), texts[0][:300], "4"), [Verdict("4", True)] * GROUP
        groups.append(Group(problem, completions, texts, verdicts, rewards, {"correctness": [*rewards]}))
    return Rollout(Stage(1, 1, 1, [], 0, PROMPTS, GROUP, TOKENS), 1, 0, drawn=groups, groups=groups)


def main() -> None:
    rollout, handing, writing, converting = synthetic_rollout(), [], [], []
    with tempfile.TemporaryDirectory() as folder:
        writer = RolloutWriter(Path(folder), 1.0)
        for _ in range(REPEATS):
            own, every = time.thread_time(), time.process_time()
            writer.add(rollout)
            handing.append(time.thread_time() - own)
            writer.wait()
            writing.append(time.process_time() - every)

            own = time.thread_time()
            as_table(rollout)
            converting.append(time.thread_time() - own)
        print(f"file: {step_file(Path(folder), 1).stat().st_size / 1e6:.2f} MB")
    print(f"CPU time on the loop's thread: {1000 * statistics.median(handing):.2f} ms")
    print(f"CPU time of the writer: {1000 * statistics.median(writing):.0f} ms")
    print(f"of that, with the GIL held: at most {1000 * statistics.median(converting):.0f} ms")


if __name__ == "__main__":
    main()
