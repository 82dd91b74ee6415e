import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.tiny import KINDS, TOKENS, make_model
from trainer.config import AdapterConfig, ModelConfig
from trainer.model import describe_model, export_model, load_model

IDS = torch.randint(TOKENS, (2, 24), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logp(model):
    return model(input_ids=IDS).logits.float().log_softmax(-1)


def load(folder, adapter=None, dtype=torch.float32):
    return load_model(ModelConfig(str(folder)), adapter or AdapterConfig(), frozen_dtype=dtype, device="cpu")


def train_and_export(base, adapter, run):
    """Move every trainable weight, export, and return the live model."""
    config, model = ModelConfig(str(base)), load(base, adapter)
    weights = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data += 0.03 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(len(weights)))
            weights[name] = weight.detach().clone()
    kernel, model.config._attn_implementation = model.config._attn_implementation, "private_kernel"
    random_state = torch.get_rng_state()
    export_model(model, describe_model(config), adapter, weights, run)
    assert torch.equal(torch.get_rng_state(), random_state)
    model.config._attn_implementation = kernel
    return model


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize("adapter", ["none", "lora", "qlora"])
@pytest.mark.parametrize("kind", KINDS)
def test_export_loads_in_plain_transformers(tmp_path, kind, adapter):
    base, run = make_model(tmp_path / "base", kind), tmp_path / "run"
    model = train_and_export(base, AdapterConfig(adapter, rank=4), run)
    plain, report = AutoModelForCausalLM.from_pretrained(run / "model", output_loading_info=True)

    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert plain.dtype == torch.float32
    torch.testing.assert_close(logp(plain), logp(model), atol=2e-4, rtol=0)
    torch.testing.assert_close(logp(load(run / "model")), logp(plain), atol=1e-5, rtol=0)
    assert (logp(plain) - logp(load(base))).abs().max() > 0.1
    tied = plain.get_output_embeddings().weight is plain.get_input_embeddings().weight
    assert tied == (kind not in ("llama", "qwen3"))

    info = describe_model(ModelConfig(str(base)))
    assert tuple(plain.generation_config.eos_token_id) == info.stop_ids
    tokenizer, chat = AutoTokenizer.from_pretrained(run / "model"), [{"role": "user", "content": "é 12?"}]
    assert tokenizer.apply_chat_template(chat) == info.tokenizer.apply_chat_template(chat)
    assert not any("private_kernel" in file.read_text() for file in run.rglob("*config.json"))
    assert {path.name for path in run.iterdir()} == ({"model"} if adapter == "none" else {"model", "adapter"})


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("kind", KINDS)
def test_adapters_stack(tmp_path, kind):
    adapter = AdapterConfig("lora", rank=4, merge=False)
    first = train_and_export(make_model(tmp_path / "base", kind), adapter, tmp_path / "sft")
    assert not (tmp_path / "sft/model/model.safetensors").exists()
    torch.testing.assert_close(logp(load(tmp_path / "sft/model")), logp(first), atol=2e-4, rtol=0)
    second = train_and_export(tmp_path / "sft/model", adapter, tmp_path / "rl")
    torch.testing.assert_close(logp(load(tmp_path / "rl/model")), logp(second), atol=2e-4, rtol=0)
    assert (logp(first) - logp(second)).abs().max() > 0.1


def test_adapter_loads_in_plain_peft_from_any_folder(tmp_path, monkeypatch):
    from peft import AutoPeftModelForCausalLM

    monkeypatch.chdir(tmp_path)
    make_model("base", "qwen2")
    model = train_and_export("base", AdapterConfig("lora"), tmp_path / "run")
    monkeypatch.chdir(tmp_path / "run")
    torch.testing.assert_close(logp(AutoPeftModelForCausalLM.from_pretrained("adapter")), logp(model))
    assert len(GenerationConfig.from_pretrained("adapter").eos_token_id) == 2


@pytest.mark.parametrize("name", ["lora", "qlora"])
def test_saved_adapter_is_merged_before_rounding(tmp_path, name):
    train_and_export(make_model(tmp_path / "base"), AdapterConfig("lora"), tmp_path / "run")
    models = [load(tmp_path / "run" / part, AdapterConfig(name), torch.bfloat16) for part in ("adapter", "model")]
    assert torch.equal(*map(logp, models))


def test_export_reads_only_the_given_weights(tmp_path):
    config, adapter = ModelConfig(str(make_model(tmp_path / "base", "qwen2"))), AdapterConfig()
    model = load(config.name)
    expected, weights = logp(model), {name: weight.detach().clone() for name, weight in model.named_parameters()}
    for weight in model.parameters():
        weight.data = torch.zeros(1)  # as useless as a shard
    export_model(model, describe_model(config), adapter, weights, tmp_path)
    assert torch.equal(logp(load(tmp_path / "model")), expected)
    assert all(weight.tolist() == [0] for weight in model.parameters())


def test_export_replaces_an_earlier_one_only_when_whole(tmp_path, monkeypatch):
    base, run = make_model(tmp_path / "base"), tmp_path / "run"
    earlier = train_and_export(base, AdapterConfig("lora"), run)

    def full_disk(*args, **kwargs):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(GenerationConfig, "save_pretrained", full_disk)
        train_and_export(base, AdapterConfig(), run)
    torch.testing.assert_close(logp(load(run / "model")), logp(earlier), atol=2e-4, rtol=0)

    train_and_export(base, AdapterConfig("lora", rank=2, merge=False), run)
    assert [path.name for path in run.iterdir()] == ["model"]
    assert json.loads((run / "model/adapter_config.json").read_text())["r"] == 2
    assert not (run / "model/config.json").exists()
