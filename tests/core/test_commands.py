import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from rewards.errors import UserError
from tests.parts import SMALL_EVAL, arguments, metrics, results, run, weights
from trainer.data.curriculum import take
from trainer.system.hardware import choose_attention

CALLS = []
STAGES = "curriculum.stages=[{steps:2,filter:{subject:[addition]}},{steps:2,prompts:2,group_size:3,max_new_tokens:5}]"


def recording(prompts, completions, **columns):
    CALLS.append({"prompts": prompts, "completions": completions, **columns})
    return [float(index % 2) for index in range(len(completions))]


def too_few(completions, **_):
    return [1.0]


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr("trainer.model.build.load_model", lambda *_, **__: pytest.fail("weights were loaded"))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_run_writes_its_whole_folder(tiny, tmp_path, capsys, caplog):
    caplog.set_level("INFO")
    folder = run(tiny("qwen2"), tmp_path, *SMALL_EVAL, "train.steps=3", "eval.every=2", "train.epochs=2")
    rows, scores = metrics(folder, times=True), results(folder)
    assert [row["step"] for row in rows] == [1, 2, 3]
    for row in rows:
        assert row["updates"] == 4 and row["grad_norm"] > 0 and len(row["batch_sha256"]) == 64
        assert row["reward"] == row["reward/letters"] and 0 < row["entropy"] < math.log(288)
        assert row["trust/sampler_gap"] < 1e-4 < row["trust/lambda"] and row["trust/kl"] > 0
        assert row["time/step"] >= row["time/sample"] + row["time/update"] > 0
    assert sorted(path.name for path in (folder / "eval").iterdir()) == ["step-0", "step-2", "step-3"]
    for scored in (scores, scores["baseline"]):
        samples = [json.loads(line) for line in (folder / scored["samples_file"]).read_text().splitlines()]
        assert len(samples) == 20
        assert scored["Pass@1"] == pytest.approx(100 * sum(sample["correct"] for sample in samples) / 20)
        assert scored["truncated"] == pytest.approx(sum(sample["truncated"] for sample in samples) / 20)
    record = yaml.safe_load((folder / "config.yaml").read_text())
    assert (record["format_version"], record["run"]["path"], record["run"]["method"]) == (1, "fast", "quatro")
    assert record["run"]["kernels"]["update"] == "blocked" and record["run"]["kernels"]["backend"] == "torch"
    before, after = (AutoModelForCausalLM.from_pretrained(path) for path in (tiny("qwen2"), folder / "model"))
    assert not torch.equal(before.lm_head.weight, after.lm_head.weight)
    assert (folder / "report.html").stat().st_size > 10_000
    assert "Pass@4" in capsys.readouterr().out and "cut off" in caplog.text and "gold" in caplog.text

    again = run(folder / "model", tmp_path / "again", *SMALL_EVAL, "command=evaluate")
    assert (again / results(again)["samples_file"]).read_text() == (folder / scores["samples_file"]).read_text()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("method", ["quatro", "gspo", "dppo", "score_centering"])
def test_the_loop_learns(tiny, tmp_path, method):
    overrides = ["reward.functions=[tests.parts.letters]", "train.steps=12", "optim.lr=1e-2", "rollout.group_size=8"]
    overrides += ["method.delta=0.3"] * (method == "quatro")
    rows = metrics(run(tiny(), tmp_path, f"method={method}", "rollout.max_new_tokens=6", *overrides))
    assert rows[-1]["reward"] > 2 * rows[0]["reward"]


def test_the_seed_decides_the_samples(tiny, tmp_path):
    hashes = [
        metrics(run(tiny(), tmp_path / str(index), "train.steps=1", *overrides))[0]["batch_sha256"]
        for index, overrides in enumerate([[], ["hardware.sample_rows=3", "model.fast=false"], ["seed=1"]])
    ]
    assert hashes[0] == hashes[1] != hashes[2]


def test_the_v100_recipe_runs_on_a_cpu(tiny, tmp_path):
    pytest.importorskip("bitsandbytes")
    model = tiny("qwen2", intermediate_size=256)  # large enough for 8-bit state
    folder = run(model, tmp_path, "hardware=v100", "hardware.device=cpu", "train.steps=3")
    record = yaml.safe_load((folder / "config.yaml").read_text())["run"]
    assert (record["hardware"]["precision"], record["kernels"]["optimizer"]) == ("fp16", "paged_8bit")
    assert metrics(folder)[-1]["updates"] == 2


def test_constant_groups_warn_and_leave_the_weights_alone(tiny, tmp_path, caplog):
    folder = run(tiny(), tmp_path, "reward.functions=[tests.parts.constant]", "optim.weight_decay=0.1")
    assert caplog.text.count("Every group has equal rewards") == 1
    original = AutoModelForCausalLM.from_pretrained(tiny()).state_dict()
    torch.testing.assert_close(weights(folder), original, atol=0, rtol=0)


def test_dynamic_sampling_replaces_constant_groups_up_to_its_limit(tiny, tmp_path, monkeypatch):
    from trainer.commands import train

    kept, learn = [], train.update
    monkeypatch.setattr(train, "update", lambda learner, r, *rest: kept.append(r.groups) or learn(learner, r, *rest))
    some = metrics(run(tiny(), tmp_path / "a", "rollout.resample=9", "reward.functions=[tests.parts.odd_golds_only]"))
    assert sum(row["prompts_drawn"] for row in some) > 8
    assert [len(groups) for groups in kept] == [4, 4] and not any(g.constant for groups in kept for g in groups)
    none = metrics(run(tiny(), tmp_path / "b", "method=dapo", "reward.functions=[tests.parts.constant]"))
    assert [(row["prompts_drawn"], row["updates"]) for row in none] == [(16, 0), (16, 0)]


def sometimes_logs(completions, log_metric, **_):
    CALLS.append(None)
    if len(CALLS) % 2:
        log_metric("seen", 3.0)
    return [0.0] * len(completions)


def test_a_metric_may_be_logged_on_only_some_calls(tiny, tmp_path):
    rows = metrics(run(tiny(), tmp_path, "method=dapo", f"reward.functions=[{__name__}.sometimes_logs]"))
    assert rows[0]["reward/sometimes_logs/seen"] == 3.0


def test_masking_truncated_completions_leaves_them_no_gradient(tiny, tmp_path):
    rows = metrics(run(tiny(), tmp_path, "rollout.mask_truncated=true", "rollout.max_new_tokens=2", "train.steps=3"))
    all_cut = [row for row in rows if row["truncated"] == 1]
    assert all_cut and all(row["updates"] == 0 and row["constant_groups"] < 1 for row in all_cut)


def test_stages_have_their_own_data_and_sizes_under_one_schedule(tiny, tmp_path):
    CALLS.clear()
    schedule = "optim.schedule=cosine", "optim.warmup=0.5", "train.minibatches=1", "train.steps=4"
    rows = metrics(run(tiny(), tmp_path / "a", STAGES, *schedule, f"reward.functions=[{__name__}.recording]"))
    assert [row["stage"] for row in rows] == [1, 1, 2, 2]
    assert [len(call["prompts"]) for call in CALLS] == [16, 16, 6, 6]
    assert set(CALLS[0]["subject"] + CALLS[1]["subject"]) == {"addition"}
    assert max(map(len, CALLS[3]["completion_ids"])) == 5
    one_stage = metrics(run(tiny(), tmp_path / "b", *schedule, "optim.warmup=1"))
    assert [row["lr"] for row in rows] == [row["lr"] for row in one_stage]
    assert rows[1]["lr"] > rows[2]["lr"] > rows[3]["lr"] > 0


def test_every_epoch_holds_each_problem_once_in_its_own_order():
    drawn = [item for position in range(0, 30, 3) for item in take(range(10), position, 3, 0)]
    epochs = [drawn[start : start + 10] for start in (0, 10, 20)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs) and epochs[0] != epochs[1]


def test_a_trl_style_file_reaches_reward_functions_as_trl_would_pass_it(tiny, tmp_path):
    CALLS.clear()
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+1?"}]
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": chat, "answer": "025", "note": "NA"}])
    run(tiny(), tmp_path / "run", f"data.path={path}", "prompt=chat", f"reward.functions=[{__name__}.recording]")
    call = CALLS[0]
    assert (call["prompts"], call["answer"], call["note"]) == ([chat] * 16, ["025"] * 16, ["NA"] * 16)
    assert all(len(reply) == 1 and reply[0]["role"] == "assistant" for reply in call["completions"])


def test_long_prompts_are_skipped_in_training_and_refused_in_evaluation(tiny, tmp_path, caplog):
    path = write_rows(tmp_path / "rows.jsonl", [{"problem": "x" * size, "answer": "1"} for size in (5, 6, 53)])
    model = tiny(max_position_embeddings=64)
    same = f"data.path={path}", f"eval.path={path}", "train.keep_shared=true"
    folder = run(model, tmp_path / "a", *same, "eval.limit=2", "eval.max_new_tokens=4")
    assert yaml.safe_load((folder / "config.yaml").read_text())["run"]["prompts_too_long"] == 1
    assert "1 of 3 prompts" in caplog.text and "2 of the 2 evaluation problems are also trained on" in caplog.text
    with pytest.raises(UserError, match="eval: 1 of 3 prompts.*64 positions.*lower eval.max_new_tokens"):
        run(model, tmp_path / "b", *same, "eval.max_new_tokens=12")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["method=score_centering", "rollout.top_p=0.9"], "rollout.top_p=1"),
        (["reward.functions=[nowhere.reward]"], "nowhere"),
        (["method._target_=nowhere.Method"], "nowhere"),
        (["prompt.max_tokens=3"], "prompt.max_tokens=3"),
        pytest.param(["hardware=h100"], "no GPU", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU")),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(tiny, tmp_path, no_weights, overrides, message):
    with pytest.raises(UserError, match=message):
        run(tiny(), tmp_path, *overrides)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3n"])
def test_a_model_that_overflows_fp16_is_refused_with_the_remedy(tiny, tmp_path, no_weights, kind):
    with pytest.raises(UserError, match="hardware.precision=fp32"):
        run(tiny(kind), tmp_path, "hardware=v100", "hardware.device=cpu")


def test_a_reward_list_of_the_wrong_length_is_named(tiny, tmp_path):
    with pytest.raises(UserError, match="too_few"):
        run(tiny(), tmp_path, f"reward.functions=[{__name__}.too_few]")


@pytest.mark.parametrize(
    ("asked", "generation", "installed", "chosen", "warnings"),
    [
        ("flash_attention_3", 9, {"flash_attn_interface", "flash_attn"}, "flash_attention_3", 0),
        ("flash_attention_3", 9, {"flash_attn"}, "flash_attention_2", 1),
        ("flash_attention_3", 9, set(), "sdpa_varlen", 1),
        ("auto", 8, {"flash_attn_interface", "flash_attn"}, "flash_attention_2", 0),
        ("flash_attention_2", 7, {"flash_attn"}, "sdpa", 1),
        ("auto", 0, {"flash_attn"}, "sdpa", 0),
    ],
)
def test_attention_falls_back_with_one_warning(monkeypatch, caplog, asked, generation, installed, chosen, warnings):
    monkeypatch.setattr("trainer.system.hardware._imports", installed.__contains__)
    assert choose_attention(asked, generation) == chosen
    assert len(caplog.records) == warnings


CHATS = [
    [("user", "Hi"), ("assistant", "Hello there")],
    [("system", "Rhyme"), ("user", "Cat?"), ("assistant", "Hat"), ("user", "Dog?"), ("assistant", "Log and frog")],
    [("user", "2+2"), ("assistant", "4")],
    [("user", "Count"), ("assistant", "one two three four five six")],
]


@pytest.fixture
def chats(tmp_path):
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in CHATS]
    path = write_rows(tmp_path / "chats.jsonl", rows)
    return [
        "command=sft",
        "prompt=chat",
        f"data.path={path}",
        "sft.holdout=0",
        "sft.batch_size=4",
        "sft.max_length=200",
    ]


def test_the_sft_loss_equals_transformers_with_labels_masked_by_hand(tiny, tmp_path, chats):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny()), AutoTokenizer.from_pretrained(tiny())
    sums, counts = [], []
    for chat in CHATS:
        ids, labels = [tokenizer.bos_token_id], [-100]
        for role, text in chat:
            header, body = (
                tokenizer.encode(part, add_special_tokens=False)
                for part in (f"<|start_header_id|>{role}<|end_header_id|>\n\n", f"{text}<|eot_id|>")
            )
            ids += header + body
            labels += [-100] * len(header) + (body if role == "assistant" else [-100] * len(body))
        counts.append(sum(label != -100 for label in labels))
        sums.append(model(torch.tensor([ids]), labels=torch.tensor([labels])).loss * counts[-1])
    loss = sum(sums) / sum(counts)
    loss.backward()

    test = f"sft.test_path={tmp_path / 'chats.jsonl'}"
    folder = run(tiny(), tmp_path / "run", *chats, test, "train.steps=1", "optim.lr=0", "train.micro_batch_tokens=70")
    (row,) = metrics(folder)
    assert (row["loss"], row["tokens"]) == (pytest.approx(loss.item(), rel=1e-5), sum(counts))
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item()
    assert row["grad_norm"] == pytest.approx(norm, rel=1e-4)
    scored = [json.loads(line) for line in (folder / results(folder)["test"]["nll_file"]).read_text().splitlines()]
    assert [row["tokens"] for row in scored] == counts
    assert [row["nll_sum"] for row in scored] == pytest.approx([value.item() for value in sums], rel=1e-5)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("merge", ["true", "false"])
def test_optimisers_see_the_same_batches_and_rl_starts_from_sft(tiny, tmp_path, merge):
    sft = ["command=sft", "adapter=lora", f"adapter.merge={merge}", "data.limit=40", "sft.holdout=8", "train.steps=6"]
    first, second = (
        run(tiny(), tmp_path / name, *sft, "sft.batch_size=8", f"optim={name}", "optim.lr=1e-2")
        for name in ("adamw", "dimuon")
    )
    assert [row["batch_sha256"] for row in metrics(first)] == [row["batch_sha256"] for row in metrics(second)]
    assert all(results(folder)["NLL"] < results(folder)["baseline"]["NLL"] for folder in (first, second))
    resumed = run(first / "model", tmp_path / "more", *sft, "sft.batch_size=8", "train.steps=1")
    assert results(resumed)["baseline"]["NLL"] == pytest.approx(results(first)["NLL"], abs=1e-4)
    assert metrics(run(first / "model", tmp_path / "rl", "adapter=lora"))[-1]["updates"] == 2


@pytest.mark.slow
def test_dropout_acts_in_sft_and_rl_says_that_it_is_off(tiny, tmp_path, chats, caplog):
    rates = [
        metrics(run(tiny(), tmp_path / rate, *chats, "adapter=lora", f"adapter.dropout={rate}"))[-1]["grad_norm"]
        for rate in ("0", "0.5")
    ]
    assert rates[0] != rates[1] and "dropout" not in caplog.text.replace(str(tmp_path), "")
    rows = metrics(run(tiny(), tmp_path / "rl", "adapter=lora", "adapter.dropout=0.5"))
    assert rows[-1]["trust/sampler_gap"] < 1e-4 and "adapter.dropout=0.5 is off in RL" in caplog.text


def test_sft_counts_what_it_cuts(tiny, tmp_path, chats, caplog):
    folder = run(tiny(), tmp_path / "run", *chats, "sft.max_length=40")
    assert (
        yaml.safe_load((folder / "config.yaml").read_text())["run"]["examples_cut"] == 2
    )  # the other two have 37 and 28 tokens
    assert "2 of 4 training examples are cut" in caplog.text


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["rollout.group_sise=4"], "rollout.group_size"),
        (["rollout.group_size=1"], "rollout.group_size"),
        (["data.path=gone.jsonl"], "gone.jsonl"),
        (["data.path={no_gold}"], "2"),
        (["reward.weights=[1,2]"], "reward.weights"),
        ([f"reward.functions=[{__name__}.too_few]"], "too_few"),
    ],
)
def test_a_mistake_ends_the_command_with_one_line(tiny, tmp_path, overrides, said):
    no_gold = write_rows(tmp_path / "rows.jsonl", [{"problem": "1+1?", "answer": "2"}, {"problem": "2+2?"}])
    own = arguments(tiny(), tmp_path / "run", *(override.format(no_gold=no_gold) for override in overrides))
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-m", "trainer", *own], cwd=root, capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert last.startswith("error: ") and said in last.replace(str(tmp_path), "")
