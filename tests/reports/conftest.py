"""Folders in the formats that the trainer and `evaluation score` write."""

import argparse
import json
from dataclasses import asdict

import pytest
import yaml

from evaluation.commands import compare
from evaluation.files.writing import write_json
from evaluation.metrics.results import summarise
from trainer.config import Config

SAMPLING = {"temperature": 0.6, "top_p": 0.95, "max_new_tokens": 64}


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


class Folders:
    """`correct` lists each problem's correct samples, out of `n`. `row` replaces fields of every sample."""

    def __init__(self, root):
        self.root = root

    def _evaluate(self, folder, name, correct, n=4, row=None, reverse=False, **measured):
        rows = (
            {
                "problem_id": f"p{i}",
                "problem": f"What is {i} + 1?",
                "gold": str(i + 1),
                "completion": f"It is \\boxed{{{i + (j < correct[i])}}}",
                "answer": str(i + (j < correct[i])),
                "correct": j < correct[i],
                "truncated": False,
                "subject": ["Algebra", "Geometry"][i % 2],
                "level": [2, 10, 1][i % 3],
            }
            | (row or {})
            for i in range(len(correct))[:: -1 if reverse else 1]
            for j in range(n)
        )
        write_lines(folder / name, rows)
        summary = summarise(folder / name, **{"answer": "marked", "sampling": SAMPLING} | measured)
        write_json((folder / name).with_name("results.json"), summary)
        return summary | {"samples_file": name}

    def _config(self, name, method, settings):
        config = asdict(Config()) | {"format_version": 1, "output_dir": name}
        config["method"] = {"_target_": f"trainer.methods.{method}"}
        config["run"] = {"method": method, "hardware": {"precision": "fp32"}}
        for key, value in (settings or {}).items():
            group, _, leaf = key.rpartition(".")
            (config[group] if group else config)[leaf] = value
        (self.root / name).mkdir(parents=True)
        (self.root / name / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        return self.root / name

    def scored(self, name, correct, **options):
        folder = self.root / name
        write_json(folder / "results.json", self._evaluate(folder, "samples.jsonl", correct, sampling=None, **options))
        return folder

    def run(self, name, correct, before=None, method="quatro", settings=None, steps=3, finished=True, **options):
        folder = self._config(name, method, settings)
        results = {"format_version": 1, "step": steps, "finished": finished}
        if correct:
            results |= self._evaluate(folder, f"eval/step-{steps}/samples.jsonl", correct, **options)
        if before:
            results["baseline"] = self._evaluate(folder, "eval/step-0/samples.jsonl", before, **options)
        write_json(folder / "results.json", results)
        row = {"entropy": 0.5, "completion_length": 20, "trust/kl": 1e-3, "trust/delta": 1e-3, "trust/lambda": None}
        row |= {"time/step": 2.0, "time/sample": 1.0, "time/grade": 0.1, "time/update": 0.8}
        if steps:
            write_lines(folder / "metrics.jsonl", (row | {"step": i + 1, "reward": i / steps} for i in range(steps)))
        return folder

    def sft(self, name, sums, tokens, before=None, settings=None, hashes="abc", examples="same"):
        folder = self._config(name, "quatro", {"command": "sft"} | (settings or {}))

        def evaluate(step, values):
            file = f"eval/step-{step}/nll.jsonl"
            pairs = enumerate(zip(values, tokens, strict=True))
            write_lines(folder / file, ({"example_id": str(i), "nll_sum": s, "tokens": t} for i, (s, t) in pairs))
            summary = {"NLL": sum(values) / sum(tokens), "examples": len(tokens), "tokens": sum(tokens), "cut": 0}
            return summary | {"nll_file": file, "measured": {"examples_sha256": examples}}

        results = {"format_version": 1, "step": len(hashes), "finished": True} | evaluate(len(hashes), sums)
        write_json(folder / "results.json", results | ({"baseline": evaluate(0, before)} if before else {}))
        rows = ({"step": i, "loss": 2 / i, "batch_sha256": sha, "time/step": 1.0} for i, sha in enumerate(hashes, 1))
        write_lines(folder / "metrics.jsonl", rows)
        return folder

    def compare(self, *arguments):
        """Run the command, and give the page's path."""
        parser, out = argparse.ArgumentParser(), self.root / "out" / "report.html"
        compare.add_arguments(parser)
        compare.run(parser.parse_args(["--out", str(out), *map(str, arguments)]))
        return out


@pytest.fixture
def folders(tmp_path):
    return Folders(tmp_path)
