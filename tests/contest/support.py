"""A task that a tiny random model learns in a few steps, and methods whose ranking on it is known."""

import importlib
import json
from dataclasses import dataclass, replace

from trainer.cli.compose import compose_plan
from trainer.cli.contest import ContestLauncher
from trainer.commands import contest
from trainer.errors import Diverged
from trainer.methods import GRPO


class Copy(GRPO):
    """A contest cannot know that this is GRPO, so it trains both."""


@dataclass(frozen=True)
class Flipped(GRPO):
    def advantages(self, rewards):
        return -super().advantages(rewards)


def arguments(model, folder, *overrides):
    """The answer to every problem is 7. A test problem's text says that it is one."""
    (folder / "conf/method").mkdir(parents=True, exist_ok=True)
    for name, target in {"copy": f"{__name__}.Copy", "flipped": f"{__name__}.Flipped"}.items():
        (folder / f"conf/method/{name}.yaml").write_text(f"_target_: {target}")
    for name, count in {"train": 12, "test": 8}.items():
        rows = [json.dumps({"problem": f"{name} {number}", "answer": "7"}) + "\n" for number in range(count)]
        (folder / f"{name}.jsonl").write_text("".join(rows))
    lines = [
        *("command=contest", "hardware=cpu", "hardware.kernels=torch", "prompt=raw", "wandb.mode=disabled"),
        *(f"model.name={model}", f"data.path={folder}/train.jsonl", f"eval.path={folder}/test.jsonl"),
        *("rollout.prompts=1", "rollout.group_size=256", "rollout.max_new_tokens=1", "train.steps=6"),
        *("eval.samples=4", "eval.max_new_tokens=1", "reward.answer=last_number", "reward.workers=1"),
        *(f"output_dir={folder}/contest", "contest.holdout=4"),
        *("contest.methods=[grpo,copy,flipped]", "contest.lrs=[1e-6,2e-2]", "contest.widen=0", "contest.seeds=3"),
        *overrides,
    ]
    return [f"--config-dir={folder}/conf", *{line.partition("=")[0]: line for line in lines}.values()]


class InProcess(ContestLauncher):
    """Spares each run the start of a process. `after` is called with each run's name and config."""

    after = staticmethod(lambda name, config: None)

    def launch(self, runs):
        failed = []
        for name, overrides in runs.items():
            config = replace(self.config(overrides), output_dir=str(self.folder / name))
            try:
                importlib.import_module(f"trainer.commands.{config.command}").run(config)
            except Diverged:
                failed.append(name)
            self.after(name, config)
        return failed, False


def run(lines, after=None):
    plan = compose_plan(lines)
    launcher = InProcess(plan, plan.folder)
    launcher.slots, launcher.after = None, after or launcher.after
    contest.run(plan.jobs[0].config, launcher)
    return plan.folder


def verdicts(folder):
    """They are given without what was spent, as no two contests take the same time."""
    return json.loads((folder / "verdicts.json").read_text()) | {"spent": None}


def pairs(folder, section):
    """The first family of comparisons in that section of the page."""
    family = next(one for one in verdicts(folder)["comparisons"] if one["section"] == section)
    return {(pair["first"], pair["second"]): pair for pair in family["pairs"]}
