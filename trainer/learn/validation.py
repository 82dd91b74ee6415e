"""Supervised examples as tokens, and their negative log-likelihood."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluation.files.writing import FORMAT_VERSION, write_json
from rewards.errors import UserError
from trainer.data import Example, encode_example
from trainer.data.prompts import Prompter
from trainer.errors import Interrupted
from trainer.learn.batching import batch_sha256
from trainer.learn.update import Learner
from trainer.system.progress import progress_bar
from trainer.types import Completion

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    ids: list[str]
    completions: list[Completion]
    cut: int  # This many examples were longer than the limit, counting those that were left out.

    @property
    def sha256(self) -> str:
        return batch_sha256(self.completions)


def encode_split(name: str, examples: Sequence[Example], prompter: Prompter, max_length: int) -> Split:
    encoded = [(example.id, encode_example(example, prompter, max_length)) for example in examples]
    kept = [(id, completion) for id, completion in encoded if completion.trained_tokens]
    if examples and not kept:
        raise UserError(f"no {name} example has an assistant token within sft.max_length={max_length}; raise it")
    if cut := sum(completion.truncated for _, completion in encoded):
        message = "%d of %d %s examples are cut at sft.max_length=%d; %d lose every assistant token and are left out"
        log.warning(message, cut, len(encoded), name, max_length, len(encoded) - len(kept))
    return Split([id for id, _ in kept], [completion for _, completion in kept], cut)


def score_split(
    folder: Path,
    split: Split,
    learner: Learner,
    interrupted: Callable[[], bool],
    sample: Callable[[Path], dict[str, Any]] | None = None,
    *,
    batch_size: int,
) -> dict[str, Any]:
    """Measure the mean NLL over tokens. `sample` adds Pass@k to the same folder and summary.

    Each example's sum and count are kept, for paired comparisons between runs.
    """
    ranks, size = learner.ranks, batch_size
    rows: list[dict[str, Any]] = []
    starts = range(0, len(split.ids), size)
    for start in progress_bar(starts, f"Scoring {folder.name}", "batch", ranks.main, leave=False):
        if ranks.any(interrupted()):
            raise Interrupted
        scored = learner.log_probabilities(split.completions[start : start + size])
        for id, (completion, logp) in zip(split.ids[start : start + size], scored.items(), strict=True):
            nll = -logp[completion.trained].double().sum().item()
            rows.append({"example_id": id, "nll_sum": nll, "tokens": completion.trained_tokens})
    tokens = sum(row["tokens"] for row in rows)
    summary: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "NLL": sum(row["nll_sum"] for row in rows) / tokens,
        "examples": len(rows),
        "tokens": tokens,
        "cut": split.cut,
        "nll_file": "nll.jsonl",
        "measured": {"examples_sha256": split.sha256},
    }
    if sample:
        sampled = sample(folder)
        summary |= sampled | {"samples_file": "samples.jsonl", "measured": sampled["measured"] | summary["measured"]}

    def write() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "nll.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        write_json(folder / "results.json", summary)

    ranks.on_main(write)
    return summary


def reopen_unscored(evaluations: Path) -> None:
    """A kill just after sampling leaves a results.json without the NLL, which must not pass for a whole one."""
    for file in evaluations.glob("step-*/results.json"):
        if "NLL" not in json.loads(file.read_text()):
            file.unlink()
