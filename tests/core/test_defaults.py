"""What a run does unasked: it checks the disk, saves by the clock, draws a curve, and guards its evaluation."""

import json
import shutil
from types import SimpleNamespace

import pytest

from evaluation.files.runs import RAW_FOLDER, load_run, read_lines, with_best_start
from evaluation.pages.text import print_table
from rewards.errors import UserError
from tests.entry.support import merge_files_once  # noqa: F401
from tests.parts import SMALL_EVAL, assert_same_run, configure, metrics, results, run, run_arguments
from trainer.collect.build import build_evaluator, build_group_sampler
from trainer.collect.training_data import load_training_data
from trainer.data.shared import find_shared
from trainer.model import describe_model
from trainer.runs import curve, saving
from trainer.runs.beginning import plan_runtime
from trainer.runs.space import measure_space
from trainer.system.disk import numbered
from trainer.types import Problem

SFT = ["command=sft", "sft.holdout=0", "sft.batch_size=2"]


def write_rows(path, texts):
    path.write_text("".join(json.dumps({"problem": text, "answer": "1"}) + "\n" for text in texts))
    return path


def size(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def with_free(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=free))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "keys", ["optim=adamw", "optim=muon", "adapter=lora", "adapter=lora optim=dimuon adapter.merge=false"]
)
def test_the_predicted_sizes_are_those_that_a_run_writes(tiny, tmp_path, keys):
    model, keys = tiny(hidden_size=128, intermediate_size=256), [*SFT, "train.steps=1", *keys.split()]
    config = configure(model, tmp_path, *keys)
    space = measure_space(config, describe_model(config.model), "fused", 1)
    run(model, tmp_path, *keys)
    assert space.checkpoint == pytest.approx(size(tmp_path / "checkpoints/step-1"), rel=0.03)
    assert space.model == pytest.approx(size(tmp_path / "model") + size(tmp_path / "adapter"), rel=0.03)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("keys", [[], SFT], ids=["train", "sft"])
def test_a_disk_that_is_too_small_is_refused_before_the_weights_load(tiny, tmp_path, monkeypatch, keys):
    with_free(monkeypatch, 1000)
    monkeypatch.setattr("trainer.model.build.load_model", None)
    with pytest.raises(UserError, match=r"needs .* of disk \(2 × .* of checkpoints.*free some space"):
        run(tiny(), tmp_path, *keys)


@pytest.mark.slow
def test_a_resume_needs_no_room_for_the_checkpoints_that_it_replaces(tiny, tmp_path, monkeypatch):
    run(tiny(), tmp_path, *SFT, "checkpoint.every=1")
    with_free(monkeypatch, size(tmp_path / "checkpoints/step-2") // 2)
    assert results(run(tiny(), tmp_path, *SFT, "train.steps=3"))["step"] == 3
    with_free(monkeypatch, 1000)
    assert results(run(tiny(), tmp_path, *SFT, "train.steps=3"))["finished"]  # a finished run writes nothing
    with pytest.raises(UserError, match="of disk"):
        run(tiny(), tmp_path, *SFT, "train.steps=4")


def test_the_clock_saves_without_changing_the_run_or_pushing_out_scheduled_checkpoints(tiny, tmp_path, monkeypatch):
    keys = ["train.steps=7", "checkpoint.every=3", "checkpoint.keep=4"]
    plain, saved, save = run(tiny(), tmp_path / "plain", *keys, "checkpoint.minutes=0"), [], saving.write_checkpoint

    def noting(parent, states, keep):
        saved.append(states["step"])
        save(parent, states, keep)

    def clock():  # every step takes five and a half minutes
        return 330.0 * len(metrics(tmp_path / "timed")) if (tmp_path / "timed/metrics.jsonl").exists() else 0.0

    monkeypatch.setattr(saving, "write_checkpoint", noting)
    for module in ("saving", "run"):
        monkeypatch.setattr(f"trainer.runs.{module}.time", SimpleNamespace(monotonic=clock))
    timed = run(tiny(), tmp_path / "timed", *keys)
    assert saved == [1, 2, 3, 4, 5, 6, 7]  # two steps without a save could cost eleven minutes
    assert list(numbered(timed / "checkpoints")) == [3, 5, 6, 7]
    assert_same_run(plain, timed)


def test_timed_checkpoints_neither_pile_up_nor_outlive_a_run_that_keeps_none(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(saving.Checkpointer, "overdue", lambda *_: True)
    keys = ["train.steps=6", "checkpoint.every=0", "checkpoint.keep=100"]
    assert list(numbered(run(tiny(), tmp_path / "kept", *keys) / "checkpoints")) == [5, 6]
    assert not numbered(run(tiny(), tmp_path / "none", *keys, "checkpoint.final=false") / "checkpoints")
    config = configure(tiny(), tmp_path / "new", *keys, "checkpoint.every=20", "checkpoint.minutes=0")
    assert measure_space(config, describe_model(config.model), "fused", 59).checkpoints == 3


@pytest.mark.parametrize("steps", [2, 12, 59, 500, 10_000])
@pytest.mark.parametrize("a_step", [4, 64, 1024])
def test_the_curve_stays_within_its_share(steps, a_step):
    plan = curve.plan_curve(steps, steps * a_step, curve.FEWEST)
    assert bool(plan) == (steps * a_step >= 960)
    if plan:
        every, samples = plan
        points = len({*range(0, steps, every), steps})
        assert 3 <= points <= 21 and samples >= curve.FEWEST and points * samples <= 0.05 * steps * a_step


@pytest.mark.slow
def test_the_points_of_the_curve_differ_only_by_the_weights(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(curve, "SHARE", 1.0)
    keys = [*SMALL_EVAL, "eval.limit=40", "eval.samples=1", "train.steps=4"]
    without = run(tiny(), tmp_path / "without", *keys, "eval.every=0")
    run(tiny(), tmp_path / "with", *keys, "train.stop_after=2")
    folder = run(tiny(), tmp_path / "with", *keys)
    assert_same_run(without, folder)
    assert "curve" not in results(without) and results(folder)["curve"]["steps"] == [0, 2, 4]
    assert "through training, on 21 problems × 1" in (folder / "report.html").read_text()

    still = run(tiny(), tmp_path / "still", *keys, "optim.lr=0")
    run(tiny(), still, *keys, "optim.lr=0", "train.steps=6")  # a longer run could afford larger points
    points = [file.read_text() for file in still.glob("eval/curve/*/samples.jsonl")]
    assert len(points) == 4 and len(set(points)) == 1


@pytest.mark.slow
def test_supervised_tuning_draws_its_held_out_loss(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(curve, "SHARE", 1.0)
    found = results(run(tiny(), tmp_path, *SFT, "sft.holdout=2", "train.steps=4"))
    assert found["curve"]["steps"] == [0, 1, 2, 3, 4]
    assert found["curve"]["values"][::4] == [found["baseline"]["NLL"], found["NLL"]]


def test_a_gain_is_shown_beside_the_better_start(tiny, tmp_path, capsys):
    from evaluation.files.writing import write_json
    from evaluation.metrics.results import summarise
    from evaluation.report import write_report

    chat = ["prompt=chat", "prompt.system=null"]
    folder = run(tiny(), tmp_path / "chat", *SMALL_EVAL, *chat, "train.steps=1")
    raw = run(tiny(), tmp_path / "raw", *SMALL_EVAL, "command=evaluate")
    found, samples = results(folder), folder / RAW_FOLDER / "samples.jsonl"
    assert samples.read_text() == (raw / results(raw)["samples_file"]).read_text()
    assert found["best_start"]["Pass@1"] == max(found["baseline"]["Pass@1"], results(raw)["Pass@1"])

    # Now let the model have been right every time without its template.
    rows = [json.dumps(row | {"correct": True, "answer": "1"}) + "\n" for row in read_lines(samples)]
    samples.write_text("".join(rows))
    write_json(samples.with_name("results.json"), summarise(samples, answer="marked") | {"samples_file": samples.name})
    write_json(folder / "results.json", with_best_start(found, folder))
    capsys.readouterr()
    print_table(load_run(folder).results)
    loss = f"{found['Pass@1'] - 100:+.1f}"
    assert f"and 100.0% without. The gain over the better start is {loss} points" in capsys.readouterr().out
    assert "from 100.0 without the chat template" in write_report(folder).read_text()


BIKE = "A bicycle goes 14 km in an hour. How far does it go in 3 hours?"
OTHER = "A barge goes 5 km in an hour, and never stops. How long does it take for 40 km?"


@pytest.mark.parametrize(
    ("trained", "tested", "shared"),
    [
        (BIKE.upper().replace(" ", "\n"), BIKE, True),
        (f"Solve this problem:\n\n{BIKE} Give only the number.", BIKE, True),
        (BIKE, f"{BIKE}\nEnd with Answer: N", True),
        ("Simplify $x^2 / x$ Let us think.", "Simplify $x^2 / x$", True),
        ("What is 17 + 25", "What is 17 + 2", False),
        ("What is 17 + 2.5?", "What is 17 + 2.", False),
        (BIKE.replace("3 hours", "4 hours"), BIKE, False),
        ("Why? Explain the tides.", "Why?", False),
    ],
)
def test_a_problem_is_found_whatever_surrounds_it(trained, tested, shared):
    train, test = ([Problem("a", "Unrelated.", ""), Problem("b", text, "")] for text in (trained, tested))
    assert find_shared(train[1:], test) == (({0}, {1}) if shared else (set(), set()))


def test_problems_that_only_look_alike_are_not_shared():
    def invoice(total):
        turns = [{"role": "system", "content": f"Invoice: {total} pounds."}, {"role": "user", "content": "The total?"}]
        return Problem("", "The total?", str(total), messages=turns, columns={"prompt": turns})

    assert find_shared([invoice(1), invoice(2)], [invoice(3), invoice(2)]) == ({1}, {1})
    assert find_shared([invoice(1), Problem("", "Other.", "")], [invoice(3)]) == (set(), set())
    train = [Problem("", "Sort: 1 23 4", ""), Problem("", "What is 6 + 7? Then double it.", "26")]
    assert find_shared(train, [Problem("", "Sort: 12 3 4", ""), Problem("", "What is 6 + 7?", "13")]) == (set(), set())


def test_each_set_may_have_an_instruction_of_its_own():
    train = [Problem("a", f"{text} Think first.", "") for text in ("Name a prime.", OTHER)]
    test = [Problem("b", f"Be brief.\n{text}\nBox it.", "") for text in (OTHER, BIKE)]
    assert find_shared(train, test) == ({1}, {0})


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("keys", [["rollout.prompts=2"], SFT], ids=["train", "sft"])
def test_shared_problems_are_left_out_and_counted(tiny, tmp_path, keys):
    clean = ["Double 4.", "Double 9."]
    files = {"all": [f"{BIKE} Box it.", *clean, BIKE], "clean": clean, "eval": [BIKE, OTHER]}
    paths = {name: write_rows(tmp_path / f"{name}.jsonl", texts) for name, texts in files.items()}
    keys = [*keys, *SMALL_EVAL, f"eval.path={paths['eval']}", "eval.samples=1", "train.steps=null"]
    folder, expected = (run(tiny(), tmp_path / name, *keys, f"data.path={paths[name]}") for name in ("all", "clean"))
    assert (results(folder)["shared_problems"], results(expected)["shared_problems"]) == (1, 0)
    assert [row["tokens" if "command=sft" in keys else "batch_sha256"] for row in metrics(folder)] == [
        row["tokens" if "command=sft" in keys else "batch_sha256"] for row in metrics(expected)
    ]
    assert "were left out of training" in (folder / "report.html").read_text()
    with pytest.raises(UserError, match="every training problem is also an evaluation problem.*keep_shared=true"):
        run(tiny(), tmp_path / "same", *keys, f"data.path={paths['eval']}")


@pytest.mark.slow
def test_a_worked_example_may_not_be_an_evaluation_problem(tiny, tmp_path):
    rows = [{"problem": f"Double {n}.", "solution": f"\\boxed{{{2 * n}}}"} for n in range(4)]
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(UserError, match="worked example 1 of prompt=few_shot is also an evaluation problem"):
        run(tiny(), tmp_path / "run", "command=evaluate", "prompt=few_shot", f"data.path={path}", f"eval.path={path}")


@pytest.mark.slow
def test_calls_of_tools_that_the_model_would_not_see_are_refused(tiny, tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "clock", "arguments": {}}}]}
    row = {"messages": [{"role": "user", "content": "Time?"}, call], "tools": [{"name": "clock"}]}
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    with pytest.raises(UserError, match="`tools` column is not shown"):
        run(tiny(), tmp_path / "run", *SFT, "prompt=chat", f"data.path={path}")


@pytest.mark.slow
def test_a_pushed_model_is_evaluated_as_it_was_trained(tiny, tmp_path, monkeypatch):
    trained = run(tiny(), tmp_path / "run", *SMALL_EVAL, "train.steps=1")
    snapshot = shutil.copytree(trained / "model", tmp_path / ("c" * 40))

    def download(name, file, revision):
        (snapshot / file).parent.mkdir()
        shutil.copy(trained / "config.yaml", snapshot / file)

    monkeypatch.setattr("trainer.model.files.fetch", lambda *_: snapshot)
    monkeypatch.setattr("trainer.model.origin.hf_hub_download", download)
    keys = ["command=evaluate", "model.name=me/mine", "hardware=cpu", "hardware.kernels=torch", *SMALL_EVAL[:-1]]
    assert results(run_arguments(keys, tmp_path / "again"))["measured"] == results(trained)["measured"]


def test_olympiadbench_fits_the_default_models_positions(tiny, tmp_path):
    path = write_rows(tmp_path / "long.jsonl", ["x" * 1300, "Double 4."])
    config = configure(tiny(max_position_embeddings=4096), tmp_path / "run", "eval=olympiadbench", f"eval.path={path}")
    runtime, asked = plan_runtime(config), []
    evaluator = build_evaluator(runtime, prompter := load_training_data(runtime).prompter)
    sampler = SimpleNamespace(generate=lambda requests, _: asked.extend(requests) or ())
    list(build_group_sampler(runtime, sampler, prompter).sample(dict(enumerate(evaluator.tasks)), 1, 3000, None))
    long, short = asked
    assert len(long.prompt) >= 1300 and (len(long.prompt) + long.max_new_tokens, short.max_new_tokens) == (4096, 3000)
