import json
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard

from rewards.errors import UserError
from trainer.cli.compose import compose_jobs
from trainer.runs.publish import check_push, model_card, push_model

OURS = ("README.md", "config.yaml", "results.json")
RESULTS = {
    **{"step": 25, "Pass@1": 61.25, "UCC@4": 1.5, "truncated": 0.02, "intervals": {"Pass@1": [55.0, 67.0]}},
    "baseline": {"Pass@1": 4.0, "UCC@4": 0.25, "truncated": None},
}


def finished_run(folder, *overrides, results=RESULTS):
    (config,) = compose_jobs(["hub.repo=ada/tuned", *overrides])
    (folder / "model").mkdir(parents=True)
    (folder / "model/model.safetensors").write_bytes(b"\0weights")
    (folder / "metrics.jsonl").write_text("{}")
    (folder / "config.yaml").write_text(yaml.safe_dump(asdict(config)))
    (folder / "results.json").write_text(json.dumps(results))
    return config


def test_the_model_goes_up_in_one_commit_with_its_card(hub, tmp_path):
    push_model(finished_run(tmp_path / "run", "hub.repo=tuned", "prompt.system='Use ``` fences'"), tmp_path / "run")
    ((repo, files),) = hub.commits
    assert (repo, hub.repos[repo], files["model.safetensors"]) == ("ada/tuned", True, b"\0weights")
    assert set(files) == {"README.md", "model.safetensors", *(f"tether/{name}" for name in OURS)}
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.tags) == ("Qwen/Qwen2.5-Math-1.5B", ["tether", "quatro"])
    assert "| Pass@1 | 4.0 | 61.2 (55.0 to 67.0) |" in card.text and "| truncated |  | 2.0% |" in card.text
    assert yaml.safe_load(card.text.split("````")[1].removeprefix("yaml"))["prompt"]["system"] == "Use ``` fences"


@pytest.mark.parametrize(
    ("override", "results", "said"),
    [
        ("command=sft", {"step": 3, "NLL": 1.5, "baseline": {"NLL": 2}, "test": {"NLL": 1.6}}, "| 2.0000 | 1.5000 |"),
        ("eval=none", {"step": 3}, "not evaluated"),
    ],
)
def test_cards_of_other_runs(override, results, said, tmp_path):
    config = finished_run(tmp_path, override, f"model.name={tmp_path}", results=results)
    card = ModelCard(model_card(config, tmp_path))
    assert said in card.text and card.data.base_model is None


def test_a_missing_token_is_found_before_training(hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    check_push(compose_jobs([])[0])
    with pytest.raises(UserError, match="hf auth login"):
        check_push(compose_jobs(["hub.repo=ada/tuned"])[0])
    assert hub.requests == []


@pytest.mark.parametrize(
    ("exists", "refused", "said"),
    [(None, "create|/api/models/", "403"), (True, "create|/write", "403.*may write"), (False, None, "is public")],
)
def test_a_push_that_would_be_refused_is_found_before_training(hub, exists, refused, said):
    hub.repos, hub.refuse = {} if exists is None else {"ada/tuned": exists}, refused
    with pytest.raises(UserError, match=said):
        check_push(compose_jobs(["hub.repo=ada/tuned"])[0])


def test_a_token_for_one_existing_repository_is_enough(hub, tmp_path):
    hub.repos, hub.refuse = {"ada/tuned": True}, "create"
    check_push(config := finished_run(tmp_path / "run"))
    push_model(config, tmp_path / "run")
    assert "model.safetensors" in hub.files("ada/tuned")


def test_a_rate_limit_stops_neither_training_nor_the_push(hub, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("time.sleep", (waits := []).append)
    hub.limited = ["POST /api/repos/create", "POST /api/models/ada/tuned/paths-info/main"]
    check_push(config := finished_run(tmp_path / "run"))
    assert "could not be checked" in caplog.text
    push_model(config, tmp_path / "run")
    assert waits == [281] and len(hub.commits) == 1


def test_only_a_readme_that_tether_wrote_is_replaced(hub, tmp_path):
    def push(step):
        push_model(finished_run(tmp_path / str(step), results={"step": step}), tmp_path / str(step))
        return hub.files("ada/tuned")

    push(1)
    assert b"for 2 steps" in (ours := push(2)["README.md"])
    for step, own in ((3, ours + b"My notes"), (4, b"# Mine")):
        hub.commits.append(("ada/tuned", {"README.md": own}))
        assert (files := push(step))["README.md"] == own and f"for {step} steps".encode() in files["tether/README.md"]


def test_a_refused_card_does_not_hold_back_the_model(hub, tmp_path, caplog):
    hub.card_errors = ['"base_model" is not a model of the Hub']
    push_model(finished_run(tmp_path / "run"), tmp_path / "run")
    assert set(hub.files("ada/tuned")) == {"model.safetensors", *(f"tether/{name}" for name in OURS)}
    assert "is not a model of the Hub" in caplog.text


@pytest.mark.parametrize(("name", "listed"), [("ada/sums", ["ada/sums"]), ("data/mine", None), ("/gone/mine", None)])
def test_a_card_lists_only_sets_of_the_hub(hub, tmp_path, name, listed):
    Path("data/mine").mkdir(parents=True)
    config = finished_run(tmp_path / "run")
    config.data.name = name
    assert ModelCard(model_card(config, tmp_path / "run")).data.datasets == listed


def test_a_private_model_never_goes_to_a_public_repository(hub, tmp_path):
    hub.repos["ada/tuned"] = False
    config = finished_run(tmp_path / "run")
    with pytest.raises(UserError, match="is public"):
        push_model(config, tmp_path / "run")
    assert hub.commits == []
    config.hub.private = False
    push_model(config, tmp_path / "run")
    assert len(hub.commits) == 1


def test_a_refused_push_says_where_the_model_is(hub, tmp_path):
    hub.refuse = "/commit/"
    with pytest.raises(UserError, match="saved in .*run/model.* 403"):
        push_model(finished_run(tmp_path / "run"), tmp_path / "run")
