import json
import os
import re
import shutil
import signal
from dataclasses import dataclass
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from benchmarks.recount import compare
from rewards.errors import UserError
from tests import parts
from tests.oracle import drawn_logp
from tests.tiny import make_tokenizer
from trainer.commands import diagnose
from trainer.diagnose.frozen import load_batch
from trainer.diagnose.page import token_texts, write_diagnosis_page
from trainer.diagnose.record import Record
from trainer.methods import DPPO
from trainer.system.stopping import Stopper

STUDY = (
    "command=diagnose",
    "method=dppo",
    "method.delta=0.01",
    "method.ratio_cap=2",
    "optim.lr=5e-3",
    "train.epochs=3",
)


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    """Drawing the charts takes longer than the study."""
    monkeypatch.setattr(diagnose, "write_diagnosis_page", lambda *_: None)


@pytest.fixture(scope="module")
def study(tiny, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diagnose, "write_diagnosis_page", write_diagnosis_page)
        return parts.run(tiny(), tmp_path_factory.mktemp("study"), *STUDY)


def read(folder, name="per-update.json"):
    return json.loads((folder / name).read_text(), parse_constant=pytest.fail)


def events(folder):
    return [json.loads(line)["event"] for line in (folder / "events.jsonl").read_text().splitlines()]


def final(folder, name="weights"):
    (checkpoint,) = (folder / "checkpoints").iterdir()
    return load_file(checkpoint / f"{name}.safetensors")


def replay(model, folder, study, *overrides):
    return parts.run(model, folder, "command=diagnose", f"diagnose.batch={study}", "optim.lr=5e-3", *overrides)


def assert_recounted(folder):
    rows = compare(folder)
    assert rows and [row for row in rows if not row[-1]] == []


def test_every_rule_removes_tokens_and_independent_code_counts_the_same(study):
    updates = read(study)
    assert [(entry["epoch"], entry["minibatch"]) for entry in updates] == [(e, m) for e in (1, 2, 3) for m in (1, 2)]
    assert_recounted(study)
    assert sum(entry["ratio_cap_hits"] for entry in updates) > 0
    for rule in ("dppo", "ppo", "gspo"):
        assert updates[0]["removed"][rule] == {"positive": 0, "negative": 0}
        assert all(sum(entry["removed"][rule][sign] for entry in updates) > 0 for sign in ("positive", "negative"))


def test_the_recount_notices_a_wrong_count(study, tmp_path):
    copy, updates = shutil.copytree(study, tmp_path / "copy"), read(study)
    updates[3]["removed"]["ppo"]["negative"] += 1
    (copy / "per-update.json").write_text(json.dumps(updates))
    assert [row[:2] for row in compare(copy) if not row[-1]] == [(4, "ppo negative")]


def test_exactly_the_removed_tokens_lose_their_gradient(study):
    for entry in read(study):
        saved = np.load(study / entry["tensors"])
        at_stake = np.repeat(saved["advantages"], saved["lengths"]) != 0
        assert ((saved["gradient"] != 0) == at_stake & ~saved["dppo_removed"]).all()
        for check in entry["autograd"].values():
            assert (check["removed_with_gradient"], check["kept_with_gradient"]) == (
                0,
                at_stake.sum() - check["removed"],
            )


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "method",
    [["method=quatro", "kl.beta=0.1"], ["method=score_centering", "method.support_size=5"], ["method=dr_grpo"]],
    ids=lambda method: method[0],
)
def test_a_study_trains_exactly_as_a_step_of_the_loop(tiny, tmp_path, method):
    shared = [
        *method,
        "train.epochs=2",
        "train.steps=1",
        "reward.functions=[tests.parts.odd_golds_only]",
        "optim.eps=1e-4",
    ]
    run = parts.run(tiny(), tmp_path / "run", *shared)
    study = parts.run(tiny(), tmp_path / "study", *shared, "command=diagnose")
    assert read(study, "batch.json")["batch_sha256"] == parts.metrics(run)[0]["batch_sha256"]
    for name in ("weights", "optimizer"):
        torch.testing.assert_close(final(study, name), final(run, name), atol=2e-5, rtol=1e-3)


def test_sentinels_match_transformers_at_the_start_and_the_end(study, tiny):
    looks, completions = read(study, "sentinels.json"), load_batch(study).completions
    assert [look["update"] for look in looks] == [0, 1, 2, 4, 6]
    first, last = (AutoModelForCausalLM.from_pretrained(tiny()) for _ in range(2))
    last.load_state_dict(final(study))
    assert [row["completion"] // 8 for row in looks[-1]["sentinels"]] == [0, 1]
    for row in looks[-1]["sentinels"]:
        sentinel = completions[row["completion"]]
        before, after = (drawn_logp(model, sentinel).sum().item() for model in (first, last))
        assert row["initial"]["log_ratio"] == pytest.approx(after - before, abs=1e-3)
        assert row["sampler"]["log_ratio"] == pytest.approx(after - sentinel.sampler_logp.sum().item(), abs=1e-3)


def test_a_replay_gives_the_same_study(study, tiny, tmp_path):
    again = replay(tiny(), tmp_path, study, *STUDY, "seed=5", "rollout.prompts=3")
    assert read(again, "batch.json") == read(study, "batch.json")
    assert [entry | {"seconds": 0} for entry in read(again)] == [entry | {"seconds": 0} for entry in read(study)]


@pytest.mark.parametrize(
    "overrides",
    [
        ["method=gspo", "model.fast=false", "train.micro_batch_tokens=100"],
        ["method=dppo", "method.divergence=topk_kl", "method.delta=0.01"],
        pytest.param(
            ["method=dppo", "method.divergence=topk_tv", "adapter=lora", "optim=dimuon", "optim.lr=0.1"],
            marks=pytest.mark.slow,
        ),
        pytest.param(["method=dapo", "hardware.precision=fp16", "train.epochs=4"], marks=pytest.mark.slow),
        ["method=quatro", "method.ratio=mean", "rollout.mask_truncated=true", "train.minibatches=4"],
    ],
    ids=" ".join,
)
def test_a_replay_under_another_method(study, tiny, tmp_path, overrides):
    other = replay(tiny(), tmp_path, study, "train.epochs=2", *overrides)
    assert read(other, "results.json")["finished"]
    assert {entry["sha256"] for entry in read(other)} == {read(study, "batch.json")["sha256"]}
    assert_recounted(other)


def test_a_replay_from_a_checkpoint_starts_where_that_ended(study, tiny, tmp_path):
    other = replay(tiny(), tmp_path, study, "method=dppo", f"diagnose.checkpoint={study}/checkpoints/step-6")
    start, end = read(other, "sentinels.json")[0]["sentinels"], read(study, "sentinels.json")[-1]["sentinels"]
    assert [row["sampler"] for row in start] == [row["sampler"] for row in end]
    assert [row["initial"]["log_ratio"] for row in start] == [0, 0]


@pytest.mark.parametrize(
    "name", ["tokens", "prompts", "lengths", "rewards", "truncated", "sampler_logp", "support_ids", "support_logp"]
)
def test_a_changed_array_is_refused(study, tmp_path, name):
    shutil.copy(study / "batch.json", tmp_path)
    arrays = dict(np.load(study / "batch.npz"))
    arrays[name].flat[3] = not arrays[name].flat[3]
    np.savez(tmp_path / "batch.npz", **arrays)
    with pytest.raises(UserError, match="diagnose.batch.*(sha256|damaged)"):
        load_batch(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("batch.json", lambda data: data.replace(b'"temperature": 1.0', b'"temperature": 0.5'), "checksum"),
        ("batch.json", lambda data: data.replace(b'"format_version": 1', b'"format_version": 2'), "format version 2"),
        ("batch.json", lambda data: data[:50], "damaged"),
        ("batch.npz", lambda data: data[:500], "damaged"),
        ("batch.npz", lambda data: b"", "damaged"),
    ],
)
def test_a_changed_file_is_refused(study, tmp_path, name, change, message):
    copy = shutil.copytree(study, tmp_path / "copy")
    (copy / name).write_bytes(change((copy / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        load_batch(copy)


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("qwen2", [], "tokenizer"),
        ("llama", ["rollout.temperature=0.7"], "set rollout.temperature=1.0"),
        ("llama", ["method=score_centering", "method.support_size=200"], "support_size=200.*top 128"),
        ("llama", ["rollout.prompts=8", "train.minibatches=8"], "4 groups"),
        ("llama", ["diagnose.checkpoint={study}"], "checkpoints/step-N"),
        ("llama", ["diagnose.checkpoint={study}/checkpoints/step-6", "adapter=lora"], "other weights"),
        ("llama", ["diagnose.batch={study}/tensors"], "holds no batch.json"),
    ],
)
def test_a_replay_that_would_mislead_is_refused(study, tiny, tmp_path, kind, overrides, message):
    with pytest.raises(UserError, match=message):
        replay(tiny(kind), tmp_path, study, *(override.format(study=study) for override in overrides))
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.slow
def test_a_top_p_batch_is_refused_to_score_centering(tiny, tmp_path):
    study = parts.run(tiny("qwen3_5"), tmp_path / "a", "command=diagnose", "rollout.top_p=0.9", "adapter=lora")
    assert_recounted(study)
    with pytest.raises(UserError, match="top_p=0.9"):
        replay(tiny("qwen3_5"), tmp_path / "b", study, "method=score_centering")


def test_a_used_folder_and_several_ranks_are_refused(study, tiny, tmp_path, monkeypatch):
    events = (study / "events.jsonl").read_text()
    assert (parts.run(tiny(), study, *STUDY) / "events.jsonl").read_text() == events  # the same study is left alone
    with pytest.raises(UserError, match="already holds a diagnosis"):
        parts.run(tiny(), study, *STUDY, "seed=5")
    with pytest.raises(UserError, match="differs in command"):
        parts.run(tiny(), study)
    (tmp_path / "metrics.jsonl").touch()
    with pytest.raises(UserError, match="already holds a diagnosis or a run"):
        parts.run(tiny(), tmp_path, *STUDY)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="command=diagnose runs in one process"):
        parts.run(tiny(), tmp_path, *STUDY)


def test_a_study_from_before_h100_was_resized_is_still_the_same_study(study, tiny):
    path, resized = study / "config.yaml", ["hardware.sample_rows=1024", "hardware.pass_tokens=8192"]
    text, events = path.read_text(), (study / "events.jsonl").read_text()
    with pytest.raises(UserError, match="already holds a diagnosis"):
        parts.run(tiny(), study, *STUDY, *resized)
    path.write_text(text.replace("  pass_tokens: null\n", ""))
    try:
        assert (parts.run(tiny(), study, *STUDY, *resized) / "events.jsonl").read_text() == events
    finally:
        path.write_text(text)


def test_a_study_from_before_a_key_existed_is_still_the_same_study(study, tiny):
    path = study / "config.yaml"
    text, events = path.read_text(), (study / "events.jsonl").read_text()
    older, removed = re.subn(r" +native: (true|false)\n", "", text)
    assert removed == 2
    path.write_text(older)
    try:
        assert (parts.run(tiny(), study, *STUDY) / "events.jsonl").read_text() == events
    finally:
        path.write_text(text)


def after_update(monkeypatch, number, action):
    add = Record.add_update

    def add_then_act(self, entry, arrays):
        add(self, entry, arrays)
        if entry["update"] == number:
            action()

    monkeypatch.setattr(Record, "add_update", add_then_act)


@pytest.mark.parametrize("cause", ["max_seconds", "signal"])
def test_a_stop_keeps_everything(study, tiny, tmp_path, monkeypatch, cause):
    stoppers = []
    monkeypatch.setattr(
        "trainer.runs.beginning.Stopper", lambda config: stoppers.append(Stopper(config)) or stoppers[0]
    )

    def stop():
        assert events(tmp_path).count("update") == len(read(tmp_path)) == 2  # written as it goes
        if cause == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            stoppers[0].training_since -= 1000

    after_update(monkeypatch, 2, stop)
    parts.run(tiny(), tmp_path, *STUDY, "train.max_seconds=1000")
    results = read(tmp_path, "results.json")
    assert (results["finished"], results["updates"]) == (False, 2) and cause in results["stopped"]
    assert [entry["removed"] for entry in read(tmp_path)] == [entry["removed"] for entry in read(study)[:2]]
    assert {value.item() for name, value in final(tmp_path, "optimizer").items() if name.endswith("/step")} == {2}
    assert events(tmp_path)[-1] == "end"


def test_the_cap_can_fall_in_sampling(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(diagnose, "write_diagnosis_page", write_diagnosis_page)
    parts.run(tiny(), tmp_path, *STUDY, "train.max_seconds=1e-9")
    assert read(tmp_path) == [] and "before there was a batch" in (tmp_path / "report.html").read_text()


def test_a_batch_that_changes_between_updates_stops_the_study(study, tiny, tmp_path, monkeypatch):
    batch = load_batch(study)
    monkeypatch.setattr(diagnose, "load_batch", lambda _: batch)
    after_update(monkeypatch, 1, lambda: batch.completions[0].sampler_logp.add_(1e-3))
    with pytest.raises(UserError, match="sha256 before update 2"):
        replay(tiny(), tmp_path, study)
    assert len(read(tmp_path)) == 1 and final(tmp_path)


@dataclass(frozen=True)
class Leaky(DPPO):
    def loss(self, scores, batch):
        return -batch.spread(batch.advantages) * scores.logp


def test_a_removed_token_with_a_gradient_is_an_error(study, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(diagnose, "load_method", lambda _: Leaky(delta=0.01))
    with pytest.raises(UserError, match="removes have a gradient"):
        replay(tiny(), tmp_path, study, "train.epochs=3")


def test_running_out_of_memory_counts_no_token_twice(study, tiny, tmp_path, monkeypatch):
    figures, calls = DPPO.loss_metrics, iter(range(1000))

    def fail_once(self, scores, batch):
        if next(calls) == 3:
            raise torch.OutOfMemoryError
        return figures(self, scores, batch)

    monkeypatch.setattr(DPPO, "loss_metrics", fail_once)
    other = replay(tiny(), tmp_path, study, *STUDY, "train.epochs=1", "train.micro_batch_tokens=120")
    for mine, theirs in zip(read(other), read(study)[:2], strict=True):
        assert np.allclose(
            np.load(other / mine["tensors"])["logp"], np.load(study / theirs["tensors"])["logp"], atol=1e-2
        )


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [(torch.OutOfMemoryError("out of memory"), "adapter=lora"), (OSError(28, "No space left"), "another output_dir")],
)
def test_a_fault_of_the_machine_names_its_remedy(tiny, tmp_path, monkeypatch, fault, remedy):
    monkeypatch.setattr(diagnose, "load_learner", Mock(side_effect=fault))
    with pytest.raises(UserError, match=remedy) as caught:
        parts.run(tiny(), tmp_path, *STUDY)
    assert "fsdp2" not in str(caught.value)  # a study runs in one process


def test_the_page_plots_and_colours(study):
    page = (study / "report.html").read_text()
    assert page.count("<svg") == 12 and 'class="up"' in page and 'class="down"' in page


def test_the_page_keeps_text_as_text_and_says_when_there_is_no_signal(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(diagnose, "write_diagnosis_page", write_diagnosis_page)
    monkeypatch.setattr("trainer.diagnose.page.token_texts", lambda _, ids: ["<img src=x>"] * len(ids))
    (data := tmp_path / "data.jsonl").write_text('{"problem": "<script>1</script>", "answer": "1"}\n')
    overrides = [f"data.path={data}", "reward.functions=[tests.parts.constant]"]
    page = (parts.run(tiny(), tmp_path / "out", "command=diagnose", *overrides) / "report.html").read_text()
    assert "<script" not in page and "<img" not in page and "&lt;script" in page and "&lt;img" in page
    assert "Every group has equal rewards" in page


def test_token_texts_join_to_the_text():
    tokenizer, text = make_tokenizer(), "3 × 4 ≈ 12 😀\n é"
    ids = tokenizer.encode(text, add_special_tokens=False)
    pieces = token_texts(tokenizer, ids)
    assert len(pieces) == len(ids) and "".join(pieces) == text
