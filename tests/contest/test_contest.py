"""Whole contests on a tiny model."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from evaluation.__main__ import main as evaluation
from evaluation.pages.contest import write_contest
from evaluation.stats.contest import CONTROL, STRESS, VERDICT
from rewards.errors import UserError
from tests import parts
from tests.contest import support
from trainer.collect.groups import GroupSampler
from trainer.commands import preflight

ROOT = Path(__file__).resolve().parents[2]
SHORT = "contest.methods=[grpo,'copy optim.lr=2e-2','flipped optim.lr=2e-2']", "contest.control=false"
LEAST = "contest.methods=[grpo]", "contest.seeds=2", "train.steps=2"


@pytest.fixture(scope="module", autouse=True)
def no_page_for_each_run():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainer.runs.run.write_report", lambda folder: None)
        yield


@pytest.fixture(scope="module")
def short(tiny, tmp_path_factory):
    """The folder, the command line, and for each run in turn its seed and every problem that it sampled."""
    lines = support.arguments(tiny(), tmp_path_factory.mktemp("short"), *SHORT)
    runs, sampled, sample = {}, {"train": set(), "eval": set()}, GroupSampler.sample

    def watched(self, tasks, *more, **named):
        sampled["eval" if more[-1] == "eval" else "train"] |= {task.problem.text for task in tasks.values()}
        return sample(self, tasks, *more, **named)

    def after(name, config):
        assert json.loads((Path(config.output_dir.removesuffix(name)) / "contest.json").read_text())["design"]
        runs[name] = {"seed": config.seed, **sampled}
        sampled.update(train=set(), eval=set())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GroupSampler, "sample", watched)
        return support.run(lines, after), lines, runs


def test_a_flipped_sign_loses_and_two_copies_tie(short):
    folder, (copy, flipped) = short[0], ("copy optim.lr=2e-2", "flipped optim.lr=2e-2")
    found = support.verdicts(folder)
    assert found["winners"] == [{"winner": "grpo", "loser": flipped}, {"winner": copy, "loser": flipped}]
    assert found["arms"]["grpo"]["setting"] == {"optim.lr": "0.02"}
    assert support.pairs(folder, VERDICT)["grpo", copy]["interval"] == [0, 0]  # so they had the same draws
    page = (folder / "report.html").read_text()
    assert "grpo wins" in page and "design unchanged" in page and "at the edge of its grid" in page
    assert not [*folder.rglob("*.safetensors")]
    opening = page[: page.index("<table")]
    assert f"grpo beats {flipped} by " in opening and opening.count("<svg") == 1
    assert {"verdicts.pdf", "pass-at-k.pdf", "entropy.pdf"} <= {path.name for path in folder.glob("paper/*")}


def test_compare_reads_a_contest_and_gives_its_verdicts(short, tmp_path):
    assert evaluation(["compare", str(short[0]), "--out", str(tmp_path / "page.html")]) == 0
    with (tmp_path / "page.csv").open(newline="") as file:
        rows = {(row["arm"], row["against"]): row for row in csv.DictReader(file) if row["metric"] == "Pass@1"}
    for pair, ours in support.pairs(short[0], VERDICT).items():
        assert [float(rows[pair][end]) for end in ("both_low", "both_high")] == pytest.approx(ours["interval"])
        assert rows[pair]["verdict"] == {"win": "better", "open": "within noise"}[ours["verdict"]]
    assert evaluation(["compare", str(short[0]), str(short[0] / "start"), "--out", str(tmp_path / "page.html")]) == 0
    assert "judged afresh" in (tmp_path / "page.md").read_text()


def test_no_test_problem_or_reported_seed_takes_part_in_a_choice(short):
    folder, _, runs = short
    tuning, later = [run for name, run in runs.items() if name.startswith("tuning")], list(runs.values())[2:]
    assert len(tuning) == 2 and list(runs.values())[:2] == tuning
    for run in tuning:
        assert run["eval"] == tuning[0]["eval"] and len(run["eval"]) == 4 and not run["eval"] & run["train"]
        assert all(text.startswith("train") for text in run["eval"] | run["train"])
    assert {run["seed"] for run in later} == {0, 1, 2} and tuning[0]["seed"] > 2
    assert all(run["eval"] == {f"test {number}" for number in range(8)} for run in later)
    assert len([*folder.rglob("eval/step-0")]) == 3  # one baseline a seed, for all arms


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("rival", ["copy", "flipped"])
def test_a_lead_at_another_rate_must_hold_in_a_rematch(tiny, tmp_path, rival):
    def mislead(name, config):
        """The rival's validation favours the rate at which nothing is learnt."""
        if name.startswith(f"tuning/{rival}") and config.optim.lr == 1e-6:
            (file,) = Path(config.output_dir).glob("eval/*/results.json")
            file.write_text(json.dumps(json.loads(file.read_text()) | {"Pass@1": 101}))

    lines = support.arguments(tiny(), tmp_path, f"contest.methods=[{rival},grpo]", "contest.control=false")
    folder = support.run(lines, mislead)
    pair, page = support.pairs(folder, VERDICT)[rival, "grpo"], (folder / "report.html").read_text()
    assert pair["interval"][1] < 0 and "Rematches" in page
    trained = {run.parent.name + run.name.partition(",")[0][8:] for run in folder.glob("final/*/*/")}
    assert trained == {"grpo=0.02", f"{rival}=1e-06", f"{rival}=0.02"}
    if rival == "copy":
        assert pair["rematch"]["interval"] == [0, 0] and not support.verdicts(folder)["winners"]
        assert "grpo leads, but not in the rematch" in page
    else:
        assert pair["rematch"]["interval"][1] < 0 and pair["higher"] == "grpo" and "grpo wins" in page

    shutil.rmtree(folder / f"final/{rival}/optim.lr=0.02,seed=1")
    before, again = support.verdicts(folder), []
    assert not write_contest(folder)[1]
    support.run(lines, lambda name, config: again.append(name))
    assert again == [f"final/{rival}/optim.lr=0.02,seed=1"] and support.verdicts(folder) == before


def test_a_contest_that_is_unfinished_has_a_page_and_no_verdict(short, tmp_path):
    folder = shutil.copytree(short[0], tmp_path / "contest")
    next(folder.glob("final/*/*/results.json")).unlink()
    assert evaluation(["report", str(folder)]) == 0
    page = (folder / "report.html").read_text()
    assert "1 of its final runs" in page and "Share correct in training" in page and " wins<" not in page
    assert not [*folder.glob("paper/*")]


def test_another_task_is_refused_in_the_same_folder(short):
    with pytest.raises(UserError, match=r"differs in train\.steps \(6, now 7\)"):
        support.run([*short[1], "train.steps=7"])


@pytest.mark.slow
def test_more_seeds_change_nothing_but_another_design_is_told_and_leaves_no_checkpoint(tiny, tmp_path):
    lines, again = support.arguments(tiny(), tmp_path, *LEAST, "contest.methods=[grpo,copy]", "contest.budget=2.5"), []
    lines += ["contest.control=false", "contest.lrs=[1e-6,1e-5,2e-2]"]

    def interrupt(name, config):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        support.run([*lines, "contest.holdout=3"], interrupt)
    assert [*tmp_path.glob("contest/tuning/*/*/checkpoints")]
    folder = support.run(lines)
    assert not [*folder.rglob("checkpoints")]
    support.run(lines, pytest.fail)
    support.run([*lines, "contest.seeds=3"], lambda name, config: again.append(config.seed))
    assert again == [2, 2, 2] and "no longer holds" not in (folder / "report.html").read_text()
    assert json.loads((folder / "contest.json").read_text())["looks"] == {"first": 2, "planned": 2}
    support.run([*lines, "contest.seeds=3", "contest.margin=5"], pytest.fail)
    assert "no longer holds: contest.margin was null, and is now 5" in (folder / "report.html").read_text()


@pytest.mark.slow
def test_identical_arms_run_once_and_only_the_challengers_pairs_are_tested(tiny, tmp_path):
    keys = "contest.methods=[grpo,gspo,flipped]", "contest.updates=[1,2]", "contest.lrs=[2e-2]", "contest.control=false"
    lines = support.arguments(tiny(), tmp_path, *keys, "contest.challenger=gspo")
    folder = support.run(lines)
    found = {pair: one["verdict"] for pair, one in support.pairs(folder, VERDICT).items()}
    one, two = ([f"{name}, {n}" for name in ("gspo", "grpo", "flipped")] for n in ("1 update", "2 updates"))
    assert list(found) == [(one[0], one[1]), (one[0], one[2]), (two[0], two[1]), (two[0], two[2])]
    assert (found[one[0], one[1]], found[one[0], one[2]]) == ("identical", "win")
    assert [path.name for path in folder.glob("final/gspo*")] == ["gspo,2_updates"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gspo", "dapo", "cispo"])
def test_the_methods_that_count_as_identical_at_one_update_learn_the_same(tiny, tmp_path, method):
    keys = "train.minibatches=1", "method.average=token", "rollout.resample=0", "kl.beta=0.1"
    norms = [
        [row["grad_norm"] for row in parts.metrics(parts.run(tiny(), tmp_path / name, f"method={name}", *keys))]
        for name in ("grpo", method)
    ]
    assert norms[1] == pytest.approx(norms[0], rel=1e-4) and all(norms[0])


@pytest.mark.slow
def test_stale_samples_aggressive_rates_the_control_and_divergence(tiny, tmp_path):
    study = "contest.methods=[grpo,flipped]", "contest.updates=[1,2]", "contest.stress=1e32", "contest.seeds=3"
    more = "contest.lrs=[2e-2,1e30]", "contest.holdout_samples=2", "eval.every=3"
    folder = support.run(support.arguments(tiny(), tmp_path, *study, *more))
    arms = support.verdicts(folder)["arms"]
    assert list(support.pairs(folder, VERDICT)) == [(f"grpo, {n}", f"flipped, {n}") for n in ("1 update", "2 updates")]
    assert arms["grpo, 1 update"]["setting"] == {"optim.lr": "0.02"}
    assert arms["grpo, 2 updates, high rate"]["diverged"] == 3
    assert support.pairs(folder, STRESS)["grpo, 2 updates, high rate", "grpo, 2 updates"]["difference"] < -50
    (control,) = (name for name in arms if name.startswith("control (grpo"))
    assert support.pairs(folder, CONTROL)["grpo, 2 updates", control]["difference"] > 50
    assert "entropy" not in arms["grpo, 2 updates, high rate"]["by_seed"]


@pytest.mark.slow
def test_a_trial_that_lost_its_checkpoint_is_trained_again(tiny, tmp_path):
    three = "contest.lrs=[1e-6,1e-5,2e-2]", "contest.budget=2.5", "train.steps=4"

    def lose(name, config):
        shutil.rmtree(Path(config.output_dir) / "checkpoints", ignore_errors=True)

    records = []
    for place, after in (("whole", None), ("lost", lose)):
        folder = support.run(support.arguments(tiny(), tmp_path / place, *LEAST, *three), after)
        records.append((json.loads((folder / "contest.json").read_text())["tuning"], support.verdicts(folder)))
    assert records[0] == records[1] and records[0][0][0]["rounds"] == [2, 4]


@pytest.mark.slow
def test_a_task_with_rewards_alone_is_judged_by_its_reward(tiny, tmp_path):
    alone = "reward.verifier=none", "reward.functions=[tests.parts.letters]", "contest.metric=Reward", "eval.every=1"
    folder = support.run(support.arguments(tiny(), tmp_path, *LEAST, "contest.lrs=[2e-2]", *alone))
    runs = sorted(folder.glob("final/grpo/*/"))
    expected = [parts.results(run)["Reward"] for run in runs]
    assert support.verdicts(folder)["arms"]["grpo"]["by_seed"]["Reward"] == pytest.approx(expected)
    assert "Test Reward" in (folder / "report.html").read_text()


def command(lines):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, "-m", "trainer", *lines], env=environment, text=True, **pipes)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["sweep.parallel=2", "hydra/launcher=joblib"])
def test_from_the_command_line_killed_and_resumed_it_ends_the_same(tiny, tmp_path, launcher):
    whole = support.run(support.arguments(tiny(), tmp_path / "whole", *LEAST))
    lines, folder = support.arguments(tiny(), tmp_path, *LEAST, launcher), tmp_path / "contest"
    if launcher.startswith("sweep"):
        late = command([*lines, "train.deadline=1"])
        assert "To go on" in late.communicate()[0] and late.returncode == 0 and not any(folder.rglob("config.yaml"))
        process = command(lines)
        while not any(folder.glob("final/*/*/metrics.jsonl")):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
        assert process.communicate()[0].startswith("Tuning: 1 arms")
        time.sleep(10)  # its jobs save and leave
        assert not write_contest(folder)[1] and not (folder / "verdicts.json").exists()
    process = command(lines)
    output = process.communicate(timeout=900)[0]
    assert process.returncode == 0, output
    assert support.verdicts(folder) == support.verdicts(whole)
    assert evaluation(["report", str(folder), "--watch"]) == 0  # which ends, as the contest has
    for run in whole.glob("final/*/*/"):
        assert parts.metrics(folder / run.relative_to(whole)) == parts.metrics(run)


@pytest.mark.slow
def test_killed_with_all_its_jobs_in_each_stage_it_ends_with_the_same_verdicts(tiny, tmp_path):
    keys = "contest.methods=[grpo,'flipped optim.lr=2e-2','copy optim.lr=2e-2']", "contest.lrs=[1e-6,1e-5,2e-2]"
    keys += ("contest.budget=2.5", "contest.control=false", "contest.seeds=4", "train.steps=4", "sweep.parallel=1")
    whole = support.run(support.arguments(tiny(), tmp_path / "whole", *keys))
    lines, folder = support.arguments(tiny(), tmp_path, *keys), tmp_path / "contest"
    for begun in ("tuning/*/*/checkpoints/*", "final/*/*seed=1/metrics.jsonl", "final/*/*seed=3/metrics.jsonl"):
        process = command(lines)
        while not any(folder.glob(begun)):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        for job in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                job.kill()
        process.kill()
        process.communicate()
        assert not (folder / "verdicts.json").exists()
    process = command(lines)
    output = process.communicate(timeout=900)[0]
    assert process.returncode == 0, output
    assert support.verdicts(folder) == support.verdicts(whole) and not [*folder.rglob("checkpoints")]
    assert max(one["seeds"] for one in support.pairs(folder, VERDICT).values()) == 4  # There was a second round.
    for run in whole.glob("final/*/*/"):
        assert parts.metrics(folder / run.relative_to(whole)) == parts.metrics(run)


@pytest.mark.slow
def test_preflight_projects_the_time_of_a_contest(tiny, tmp_path):
    lines = support.arguments(tiny(), tmp_path, *LEAST, "command=preflight")
    preflight.run(support.compose_plan(lines).jobs[0].config)
    checks = json.loads((tmp_path / "contest/preflight.json").read_text())["checks"]
    run, whole = (row["figures"] for row in checks if row["name"].startswith("projected"))
    test = run["evaluation_seconds"]
    # Two trials and four final runs; six tests, and two validations of half the size.
    assert whole["seconds"] == pytest.approx(6 * (run["seconds"] - 2 * test) + 7 * test)
    support.run([*lines, "command=contest"])  # in the folder that preflight has used


def test_a_dry_run_says_the_cost_and_an_unfair_arm_is_refused(tiny, tmp_path, capsys):
    lines = support.arguments(tiny(), tmp_path, *LEAST, "contest.dry_run=true")
    assert not support.run(lines).exists() and "at most 12 steps" in capsys.readouterr().out
    for own in ("eval.samples=8", "eval.every=1", "train.stop_after=1", "command=sft", "rollout.max_new_tokens=9"):
        with pytest.raises(UserError, match=f"all arms must share {own.partition('=')[0]}"):
            support.run([*lines, f"contest.methods=['grpo {own}']"])
    with pytest.raises(UserError, match=r"all arms must share reward\.weights"):
        support.run([*lines, "contest.methods=['grpo reward.weights=[2]']", "contest.metric=Reward"])
    with pytest.raises(UserError, match="samples 512 completions a step and the contest 256"):
        support.run([*lines, "contest.methods=['grpo rollout.prompts=2']"])
    support.run([*lines, "contest.methods=['grpo rollout.prompts=2 rollout.group_size=128 reward.weights=[2]']"])


def test_a_metric_that_the_task_lacks_is_refused_before_any_training(tiny, tmp_path):
    with pytest.raises(UserError, match=r"contest\.metric=Reward is not in"):
        support.run(support.arguments(tiny(), tmp_path, *LEAST, "contest.lrs=[1e-2]", "contest.metric=Reward"))
    assert not (tmp_path / "contest/final").exists()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("changed", ["starting weights", "training data", "test problems"])
def test_a_file_that_changes_after_tuning_stops_the_contest(tiny, tmp_path, changed):
    model = shutil.copytree(tiny(), tmp_path / "model")
    lines = support.arguments(model, tmp_path, *LEAST, "contest.control=true")

    def change(name, config):
        if name.startswith("tuning") and config.optim.lr == 2e-2 and changed == "starting weights":
            shutil.copytree(tiny(num_hidden_layers=3), model, dirs_exist_ok=True)
        elif name.startswith("tuning") and config.optim.lr == 2e-2:
            file = tmp_path / ("train.jsonl" if changed == "training data" else "test.jsonl")
            file.write_text(file.read_text().replace(" 1", " 99"))

    for after in (change, pytest.fail):
        with pytest.raises(UserError, match=f"the {changed} have changed .* delete (start|final)/"):
            support.run(lines, after)


def test_a_contest_keeps_no_rollouts(short):
    assert list(short[0].rglob("metrics.jsonl")) and not list(short[0].rglob("rollouts"))
