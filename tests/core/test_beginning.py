"""What is settled when a run begins: its template's date, its adapter's effect, and its teacher's end of turn."""

import json
import os
import shutil
from datetime import datetime, timedelta

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from evaluation.files.runs import CONTEST_FILE
from rewards.errors import UserError
from tests import parts
from tests.tiny import CHATML_TEMPLATE
from trainer.config import ModelConfig
from trainer.data.prompts import Prompter
from trainer.model import describe_model
from trainer.runs.beginning import plan_runtime
from trainer.types import Problem


def move_the_clock(monkeypatch, days):
    class Later(datetime):
        @classmethod
        def now(cls):
            return datetime.now() + timedelta(days=days)

    for module in ("trainer.runs.beginning", "transformers.utils.chat_template_utils"):
        monkeypatch.setattr(f"{module}.datetime", Later)


@pytest.fixture
def dated(tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y-%m-%d') }}" + CHATML_TEMPLATE)
    return "prompt=chat", f"model.chat_template={tmp_path / 'dated.jinja'}", "checkpoint.models=none"


def prompt(model, folder, *overrides, text="?"):
    runtime = plan_runtime(parts.configure(model, folder, *overrides))
    ids = Prompter(runtime.config.prompt, runtime.model.info.tokenizer).encode(Problem("1", text, "1"))
    return runtime.model.info.tokenizer.convert_ids_to_tokens(list(ids))


def test_a_run_and_its_contest_keep_the_date_of_their_first_day(tiny, tmp_path, dated, monkeypatch):
    model, folder = tiny("qwen2"), tmp_path / "contest" / "final" / "a"
    parts.run(model, folder, *dated, "train.steps=1")
    (tmp_path / "contest" / CONTEST_FILE).write_text("{}")
    first = prompt(model, folder, *dated)
    move_the_clock(monkeypatch, 3)
    assert prompt(model, folder, *dated) == prompt(model, folder.with_name("b"), *dated) == first
    assert prompt(model, tmp_path / "new", *dated) != first
    parts.run(model, folder, *dated, "train.steps=2")
    assert json.loads((folder / "results.json").read_text())["step"] == 2


@pytest.mark.slow
def test_a_run_that_recorded_no_rules_keeps_its_date_and_its_tokens(tiny, tmp_path, dated):
    folder = parts.run(tiny("qwen2"), tmp_path / "run", *dated, "train.steps=1")
    record = yaml.safe_load((folder / "config.yaml").read_text())
    del record["run"]["prompts"]
    (folder / "config.yaml").write_text(yaml.safe_dump(record))
    os.utime(folder / "config.yaml", (0, datetime(2025, 3, 4, 12).timestamp()))
    tokens = prompt(tiny("qwen2"), folder, *dated, text="<|endoftext|>")
    assert "".join(tokens).startswith("2025-03-04") and "<|endoftext|>" in tokens


def save_adapter(base, folder, trained=True, **edits):
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=not trained)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edits))
    return folder


@pytest.mark.parametrize("key", ["model.name", pytest.param("teacher.name", marks=pytest.mark.slow)])
def test_an_adapter_that_would_change_nothing_is_refused(tiny, tmp_path, key):
    def build(folder):
        teacher = ["method=distill", f"teacher.name={tiny()}"]
        return plan_runtime(parts.configure(tiny(), tmp_path / "run", *teacher, f"{key}={folder}"))

    with pytest.raises(UserError, match=f"{key}=.*lora_alpha is 0"):
        build(save_adapter(tiny(), tmp_path / "silent", lora_alpha=0))
    with pytest.raises(UserError, match=f"{key}=.*multiply to zero"):
        build(save_adapter(tiny(), tmp_path / "fresh", trained=False))
    build(save_adapter(tiny(), tmp_path / "patterned", lora_alpha=0, alpha_pattern={"q_proj": 4}))

    merged = shutil.copytree(tiny(), tmp_path / "merged")
    save_adapter(tiny(), merged / "checkpoint-10")
    build(merged)
    build(save_adapter(tiny(), merged / "tuned"))
    with pytest.raises(UserError, match=f"{key}=.*adapter in tuned/.*name {merged / 'tuned'}"):
        build(merged)
    shutil.move(merged / "tuned" / "adapter_model.safetensors", merged)
    with pytest.raises(UserError, match="no adapter_config.json"):
        build(merged)


@pytest.mark.slow
def test_the_student_stops_where_its_teacher_ends_a_turn(tiny, tmp_path):
    student = shutil.copytree(tiny("qwen2"), tmp_path / "base")
    (student / "chat_template.jinja").unlink()
    before = describe_model(ModelConfig(str(student)))
    end = before.tokenizer.convert_tokens_to_ids("<|im_end|>")
    options = "method=distill", f"teacher.name={tiny('qwen2')}", "train.steps=1"
    assert end not in before.stop_ids
    assert plan_runtime(parts.configure(student, tmp_path / "run", *options)).model.info.stop_ids == (
        *before.stop_ids,
        end,
    )
    folder = parts.run(student, tmp_path / "run", *options)
    for model in (folder / "model", *folder.glob("checkpoints/step-*")):
        assert end in describe_model(ModelConfig(str(model))).stop_ids
