"""Rounds of seeds, budgets and resumes, with a launcher that writes known scores in place of training."""

import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from evaluation.stats.comparison import _from_match
from evaluation.stats.contest import CONTROL, STALE, STRESS, VERDICT, Contest
from rewards.errors import UserError
from trainer.cli.compose import compose_plan
from trainer.cli.contest import ContestLauncher
from trainer.commands import contest

PROBLEMS = 30
LINE = "command=contest hardware=cpu train.steps=10 contest.metric=Reward contest.lrs=[1e-6] contest.control=false"


@dataclass
class Scripted(ContestLauncher):
    """A run scores `truth(keys)`, with luck of its own. The launcher is killed after `life` runs."""

    def launch(self, runs):
        for name, overrides in runs.items():
            if len(self.started) == self.life:
                raise InterruptedError
            self.started.append(name)
            keys, draw = (
                dict(line.split("=", 1) for line in overrides),
                np.random.default_rng(zlib.crc32(name.encode())),
            )
            write(self.folder / name, keys, self.truth(keys) + draw.normal() + draw.normal(0, 0.1, PROBLEMS))
        return [], False


def write(folder, keys, rewards):
    step = keys.get("train.stop_after", 10 if "method" in keys else 0)
    place = folder / f"eval/step-{step}"
    place.mkdir(parents=True, exist_ok=True)
    rows = [{"key": str(i), "problem_id": str(i), "reward": one, "samples": 1} for i, one in enumerate(rewards)]
    (place / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    summary = {"format_version": 1, "Reward": rewards.mean(), "measured": {}}
    (place / "results.json").write_text(json.dumps(summary))
    (folder / "results.json").write_text(json.dumps(summary | {"samples_file": f"eval/step-{step}/samples.jsonl"}))


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Run a contest without its page. Return it, and the names of the runs that it started."""
    monkeypatch.setattr(contest, "write_contest", lambda folder: (folder, Contest(folder).finished))
    monkeypatch.setattr(contest, "announce", lambda folder: None)
    monkeypatch.setattr("trainer.contest.folder.has_progress", lambda run: True)
    monkeypatch.setattr("trainer.contest.folder.ContestFolder._runs", lambda self: runs_in(self.path))

    def play(truth, line, name="contest", life=None):
        plan = compose_plan([*LINE.split(), *line.split(), f"output_dir={tmp_path / name}"])
        launcher = Scripted(plan, plan.folder)
        launcher.truth, launcher.life, launcher.started = truth, life, []
        contest.run(plan.jobs[0].config, launcher)
        return Contest(plan.folder), launcher.started

    return play


def runs_in(folder: Path):
    return sorted({file.parents[2] for file in folder.glob("**/eval/*/results.json")})


def by_method(**scores):
    return lambda keys: 0 if "reward.shuffle" in keys else scores.get(keys.get("method"), 0)


def found(played, section=VERDICT):
    family = next(one for one in played.families() if one.section == section)
    return {match.label: (match.verdict, match.seeds) for match in family.matches}


def test_seeds_go_only_to_the_pairs_that_are_open(play):
    truth = by_method(quatro=1000, gspo=500, dppo=1000)
    played, started = play(truth, "contest.methods=[quatro,gspo,dppo] contest.seeds=6 contest.control=true")
    assert found(played) == {"quatro − gspo": ("win", 3), "quatro − dppo": ("open", 6), "gspo − dppo": ("win", 3)}
    assert {one.name: len(one.runs) for one in played.entrants} == {
        "quatro": 6,
        "gspo": 3,
        "dppo": 6,
        "control (quatro)": 3,
    }
    assert len(started) == 18 + 6 and set(found(played, CONTROL).values()) == {("win", 3)}


def test_a_budget_that_is_raised_ends_as_if_it_had_been_there_from_the_start(play):
    truth, line = by_method(quatro=50, gspo=50), "contest.methods=[quatro,gspo] contest.seeds=12 contest.margin=2"
    with pytest.raises(UserError, match="less than the 60 steps"):
        play(truth, f"{line} contest.max_steps=59")
    played, _ = play(truth, f"{line} contest.max_steps=99")
    assert played.finished and found(played) == {"quatro − gspo": ("open", 4)} and played.record["spent"]["steps"] == 80
    played, whole = play(truth, f"{line} contest.max_steps=999")[0], play(truth, line, "whole")[0]
    assert found(played)["quatro − gspo"][0] == "equal" and not played.record["changes"]
    assert [one.matches for one in played.families()] == [one.matches for one in whole.families()]


def test_a_rematch_beyond_the_budget_leaves_only_its_own_pair_open(play):
    def truth(keys):
        """Only GSPO prefers the higher rate."""
        is_best = (keys.get("optim.lr") == "1e-05") == (keys.get("method") == "gspo")
        return by_method(quatro=1000)(keys) + 100 * is_best

    line = "contest.methods=[quatro,gspo,dppo] contest.challenger=quatro contest.lrs=[1e-6,1e-5] contest.widen=0"
    played, _ = play(truth, f"{line} contest.max_steps=179 contest.seeds=5")
    assert played.finished and found(played) == {"quatro − gspo": ("open", 3), "quatro − dppo": ("win", 3)}
    assert [match.awaits_rematch for match in played.families()[0].matches] == [True, False]
    played, started = play(truth, f"{line} contest.max_steps=180 contest.seeds=5")
    assert len(started) == 3 and set(found(played).values()) == {("win", 3)}


@pytest.mark.slow
def test_a_contest_that_is_killed_again_and_again_ends_with_the_same_verdicts(play):
    def truth(keys):
        """Validation misleads GSPO about its rate."""
        is_high = (keys.get("optim.lr") == "1e-05") != (keys.get("method") == "gspo" and "train.holdout" in keys)
        return by_method(quatro=57, gspo=50, dppo=50)(keys) + 10 * is_high

    line = "contest.methods=[quatro,gspo,dppo] contest.lrs=[1e-6,1e-5] contest.widen=0 contest.seeds=9 contest.margin=4"
    (whole, started), kills = play(truth, line, "whole"), 0
    while True:
        try:
            played, _ = play(truth, line, life=1 + kills % 5)
            break
        except InterruptedError:
            kills += 1
    assert kills > 5 and [verdict for verdict, _ in found(played).values()] == ["win", "win", "equal"]
    for ours, theirs in zip(played.families()[0].matches, whole.families()[0].matches, strict=True):
        assert (ours.gap, ours.rematch, ours.verdict) == (theirs.gap, theirs.rematch, theirs.verdict)
    assert len(runs_in(played.folder)) == len(started) and played.families()[0].matches[0].rematch


def test_who_is_compared_with_whom(play):
    def truth(keys):
        scores = {("quatro", "8"): (47, 46), ("quatro", "1"): (50, 45), ("dppo", "8"): (30, 0), ("dppo", "1"): (40, 20)}
        both = scores.get((keys.get("method"), keys.get("train.minibatches")), (0, 0))
        return 100 * both[keys.get("optim.lr") == "1e-05"]

    played, _ = play(truth, "contest.methods=[quatro,dppo] contest.updates=[8,1] contest.stress=10 contest.seeds=2")
    one, eight = ", 1 update", ", 8 updates"
    pushed = {f"quatro{eight}": -1, f"quatro{one}": -5, f"dppo{eight}": -30, f"dppo{one}": -20}
    gaps = [(f.section, {match.label: round(match.gap.value / 100) for match in f.matches}) for f in played.families()]
    assert gaps == [
        (VERDICT, {f"quatro − dppo{one}": 10, f"quatro − dppo{eight}": 17}),
        (STALE, {"8 updates − 1 update, quatro": -3, "8 updates − 1 update, dppo": -10}),
        (STALE, {f"quatro − dppo{eight}": 7}),
        (STRESS, {f"high − chosen, {arm}": gap for arm, gap in pushed.items()}),
        (STRESS, {f"quatro − dppo{one}": 25, f"quatro − dppo{eight}": 46}),
    ]


def test_seeds_that_have_been_run_are_never_dropped_silently(play):
    truth, line = by_method(), "contest.methods=[quatro,gspo]"
    assert found(play(truth, f"{line} contest.max_steps=160")[0]) == {"quatro − gspo": ("open", 8)}
    with pytest.raises(UserError, match="results on 8 seeds, but this command allows only 5"):
        play(truth, line)
    assert not play(truth, f"{line} contest.seeds=8")[0].record["changes"]
    assert [one["key"] for one in play(truth, f"{line} contest.seeds=4")[0].record["changes"]] == ["contest.seeds"]


def test_the_stated_power_is_that_of_the_seeds_and_looks_that_will_run(play):
    def power(line, name):
        played, _ = play(by_method(), f"contest.methods=[quatro,gspo] {line}", name)
        seeds, lead = re.search(r"(\d+) seeds find a lead of about ([\d.]+)", str(played.record["cost"])).groups()
        return int(seeds), float(lead)

    planned, _ = power("contest.max_steps=140", "planned"), power("contest.max_steps=60", "extended")
    extended, cut = power("contest.max_steps=140", "extended"), power("contest.max_steps=140 contest.seeds=20", "cut")
    assert planned[0] == extended[0] == cut[0] == 7 and 1.3 * planned[1] < min(extended[1], cut[1])


@pytest.mark.parametrize("one_update", ["contest.updates=[1]", "rollout.prompts=1"])
def test_a_budget_pays_for_identical_arms_once(play, one_update):
    played, _ = play(by_method(), f"contest.methods=[grpo,gspo,quatro] {one_update} contest.max_steps=120")
    assert played.looks.planned == played.seeds == 6


def test_compare_shows_the_rematch_that_made_a_pair_equal(play):
    def truth(keys):
        """Tuning misleads GSPO about the rate, and the rate alone decides the test score."""
        is_high = keys.get("optim.lr") == "1e-05"
        return 100 * ((keys["method"] == "quatro") == is_high) if "train.holdout" in keys else 50 * is_high

    line = "contest.methods=[quatro,gspo] contest.lrs=[1e-6,1e-5] contest.widen=0 contest.margin=5 contest.seeds=8"
    (match,) = play(truth, line)[0].families()[0].matches
    shown = _from_match("Reward", match)
    assert match.gap.value > 40 and shown.direction == "equal" and abs(shown.value) < 5
