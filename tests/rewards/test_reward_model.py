"""A reward model, against TRL's GRPOTrainer."""

import json
import shutil
from contextlib import ExitStack

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertTokenizer, RobertaConfig

from rewards.errors import UserError
from tests.parts import SMALL_EVAL, assert_same_run, metrics, results, run
from trainer.collect.reward_model import RewardModel
from trainer.config import Config

PROMPTS, COMPLETIONS = ["Why?", "Why?", "Why?", "And how so?"], [" Because.", "", " Because.", " Like this, I think."]


def classifier(model, folder, seed=0, labels=1):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        AutoModelForSequenceClassification.from_pretrained(model, num_labels=labels).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def planned(folder, style="raw"):
    config = Config()
    config.reward.model, config.prompt.style = str(folder), style
    return RewardModel(config, torch.device("cpu"))


def scores(folder, prompts, completions, style="raw"):
    with ExitStack() as resources:
        (model := planned(folder, style)).start(resources)
        return model(prompts, completions)


def test_padding_changes_no_score(tiny, tmp_path):
    folder = classifier(tiny(), tmp_path)
    model, tokenizer = (kind.from_pretrained(folder) for kind in (AutoModelForSequenceClassification, AutoTokenizer))
    texts = map(str.__add__, PROMPTS, COMPLETIONS)
    alone = [model(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits.item() for text in texts]
    assert scores(folder, PROMPTS, COMPLETIONS) == pytest.approx(alone, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen2"])  # Llama has no pad token.
def test_the_scores_are_those_of_trl(tiny, tmp_path, monkeypatch, kind):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    folder = classifier(tiny(kind), tmp_path / "rm")
    settings = trl.GRPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to=[])
    rows = datasets.Dataset.from_dict({"prompt": PROMPTS})
    peer = trl.GRPOTrainer(str(tiny(kind)), str(folder), settings, train_dataset=rows)
    chats = [[{"role": "user", "content": text}] for text in PROMPTS]
    replies = [[{"role": "assistant", "content": text}] for text in COMPLETIONS]
    plain, chat = (
        pytest.approx(peer._calculate_rewards([{}] * 4, *pair, [[]] * 4)[:, 0].tolist(), abs=1e-5)
        for pair in ((PROMPTS, COMPLETIONS), (chats, replies))
    )
    found = scores(folder, PROMPTS, COMPLETIONS)
    assert found == plain and found[0] == found[2] and len(set(found)) == 3
    assert scores(folder, chats, replies) == chat and scores(folder, PROMPTS, COMPLETIONS, "chat") == chat
    assert scores(folder, PROMPTS[:3], COMPLETIONS[:3]) == found[:3]  # Another rank's prompts change no bit.
    monkeypatch.setattr("trainer.collect.reward_model.BATCH_TOKENS", 1)
    assert scores(folder, PROMPTS, COMPLETIONS) == plain


def test_what_is_no_reward_model_is_refused(tiny, tmp_path):
    def changed(source, name, **keys):
        file = shutil.copytree(source, tmp_path / name) / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | keys))
        return file.parent

    good = classifier(tiny(), tmp_path / "good")
    (changed(good, "empty") / "model.safetensors").unlink()
    for folder, fault in {
        tiny(): "is a LlamaForCausalLM",
        changed(good, "two", id2label={0: "a", 1: "b"}): "has 2 labels",
        changed(good, "short", max_position_embeddings=512): "has 512 positions",
        changed(good, "unknown", model_type="unheard_of"): "did not load",
        tmp_path / "empty": "holds no weights",
        tmp_path / "absent": "is not a folder",
    }.items():
        with pytest.raises(UserError, match=rf"reward\.model=\S+ {fault}"):
            planned(folder)
    headless = changed(tiny(), "headless", architectures=["LlamaForSequenceClassification"], id2label={0: "a"})
    with pytest.raises(UserError, match=r"lacks the weights score\.weight"):
        scores(headless, PROMPTS, COMPLETIONS)
    with pytest.raises(UserError, match="5001 tokens exceed the 4096"):
        scores(good, ["a"], ["b" * 5000])


@pytest.mark.slow
def test_a_run_resumes_only_with_the_same_reward_model(tiny, tmp_path):
    folder = classifier(tiny("qwen2"), tmp_path / "rm")
    keys = ["reward.functions=[rewards.model]", f"reward.model={folder}", *SMALL_EVAL, "eval.verifier=none"]
    whole = run(tiny(), tmp_path / "whole", *keys)
    assert metrics(whole)[0]["grad_norm"] > 0 and results(whole)["measured"]["reward"]["model"]
    run(tiny(), tmp_path / "parts", *keys, "train.stop_after=1")
    classifier(tiny("qwen2"), folder, seed=1)
    with pytest.raises(UserError, match=r"differs in .*rewards\.model"):
        run(tiny(), tmp_path / "parts", *keys)
    classifier(tiny("qwen2"), folder)
    assert_same_run(whole, run(tiny(), tmp_path / "parts", *keys))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["evaluate", "sft", "diagnose", "preflight"])
def test_every_command_loads_it(tiny, tmp_path, monkeypatch, command):
    calls, score = [], RewardModel._score
    monkeypatch.setattr(RewardModel, "_score", lambda self, texts: calls.append(texts) or score(self, texts))
    keys = ["reward.functions=[rewards.model]", f"reward.model={classifier(tiny(), tmp_path / 'rm')}", *SMALL_EVAL]
    keys += ["sft.holdout=2", "sft.batch_size=2"] * (command == "sft")
    run(tiny(), tmp_path / "run", *keys, "eval.verifier=none", f"command={command}")
    assert calls


def test_an_encoder_gets_its_first_token_and_only_the_positions_that_it_has(tmp_path):
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "why", "so"]
    tokenizer = BertTokenizer({word: id for id, word in enumerate(words)})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    shape = RobertaConfig(vocab_size=7, max_position_embeddings=3004, num_labels=1, initializer_range=1.0, **sizes)
    model = AutoModelForSequenceClassification.from_config(shape).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    expected = model(**tokenizer("why so", return_tensors="pt")).logits.item()
    assert scores(tmp_path, ["why"], [" so"]) == pytest.approx([expected], abs=1e-5)
    with pytest.raises(UserError, match="3003 tokens exceed the 3002"):
        scores(tmp_path, ["why"], [" so" * 3000])
