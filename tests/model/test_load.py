import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from rewards.errors import UserError
from tests.tiny import KINDS, TOKENS, make_model
from trainer.config import AdapterConfig, ModelConfig
from trainer.model import describe_model, load_model

IDS = torch.randint(TOKENS, (1, 24), generator=torch.Generator().manual_seed(0))
DENSE = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: make_model(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


def load(folder, adapter="none", dtype=torch.float32, trainable=True, **keys):
    config, adapter = ModelConfig(str(folder)), AdapterConfig(adapter, **keys)
    return load_model(config, adapter, frozen_dtype=dtype, device="cpu", trainable=trainable)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    "kind, stops, positions, safe",
    [
        ("llama", {"<|eot_id|>", "<|end_of_text|>"}, 4096, True),
        ("qwen2", {"<|im_end|>", "<|endoftext|>"}, 4096, True),
        ("qwen3", {"<|im_end|>", "<|endoftext|>"}, 4096, True),
        ("qwen3_5", {"<|im_end|>", "<|endoftext|>"}, 4096, False),
        ("gemma3n", {"<end_of_turn>", "<eos>"}, 4096, False),
        ("gpt2", {"<|endoftext|>"}, 1024, True),
    ],
)
def test_description_needs_no_weights(models, tmp_path, kind, stops, positions, safe):
    folder = shutil.copytree(models[kind], tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    info = describe_model(ModelConfig(str(folder)))
    assert sorted(info.tokenizer.convert_ids_to_tokens(list(info.stop_ids))) == sorted(stops)
    assert (info.max_positions, info.fp16_safe, info.config.hidden_size) == (positions, safe, 32)
    assert len(info.tokenizer) == TOKENS < info.config.vocab_size
    assert info.tokenizer.decode(info.tokenizer.encode("é 1\n", add_special_tokens=False)) == "é 1\n"


def test_stop_tokens(models):
    info = describe_model(ModelConfig(str(models["qwen2"]), stop_tokens=["<|im_start|>"]))
    assert info.tokenizer.convert_tokens_to_ids("<|im_start|>") in info.stop_ids
    with pytest.raises(UserError, match="model.stop_tokens.*rollout.stop"):
        describe_model(ModelConfig(str(models["qwen2"]), stop_tokens=["several"]))


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_those_of_the_checkpoint(models, kind):
    model, saved = load(models[kind], dtype=torch.bfloat16), load_file(models[kind] / "model.safetensors")
    for name, weight in model.named_parameters():
        stored = saved.get(name, saved.get(name.replace("model.", "model.language_model.", 1)))
        assert weight.requires_grad and weight.dtype == torch.float32 and torch.equal(weight, stored)
    assert type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
    assert model.config._attn_implementation == "sdpa"


def test_text_model_equals_the_multimodal_class(models):
    whole = AutoModelForImageTextToText.from_pretrained(models["qwen3_5"], ignore_mismatched_sizes=True)
    torch.testing.assert_close(load(models["qwen3_5"])(input_ids=IDS).logits, whole(input_ids=IDS).logits)


def test_gemma_caps_logits_and_takes_every_id(tmp_path):
    model = load(make_model(tmp_path, "gemma3n", vocab_size_per_layer_input=264, final_logit_softcapping=1.0))
    logits = model(input_ids=torch.tensor([[1, 263, 264, 287]])).logits
    assert 0.9 < logits.abs().max() <= 1


@pytest.mark.parametrize("adapter", ["lora", "qlora"])
@pytest.mark.parametrize("kind", KINDS)
def test_adapters_train_in_fp32_on_a_frozen_base(models, kind, adapter):
    model = load(models[kind], adapter, torch.bfloat16)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    expected = {"qwen3_5": DENSE | {"in_proj_qkv", "in_proj_z", "out_proj"}, "gpt2": {"c_attn", "c_proj", "c_fc"}}
    assert {name.split(".")[-4] for name in trained} == expected.get(kind, DENSE)
    assert {weight.dtype for weight in trained.values()} == {torch.float32}
    frozen = {weight.dtype for weight in model.parameters() if not weight.requires_grad}
    assert frozen == ({torch.bfloat16, torch.uint8} if adapter == "qlora" else {torch.bfloat16})
    with torch.no_grad():
        model(input_ids=IDS)  # as a sampler does before the update
    model.train()(input_ids=IDS, labels=IDS).loss.backward()
    assert all(weight.grad.abs().sum() > 0 for name, weight in trained.items() if "lora_B" in name)


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_untrainable_model_is_frozen_and_bare(models, adapter):
    model = load(models["llama"], adapter, torch.bfloat16, trainable=False)
    assert {(weight.dtype, weight.requires_grad) for weight in model.parameters()} == {(torch.bfloat16, False)}
    assert not hasattr(model, "peft_config")


def test_adapter_follows_the_global_seed(models):
    def factor(seed):
        torch.manual_seed(seed)
        return next(weight for name, weight in load(models["llama"], "lora").named_parameters() if "lora_A" in name)

    assert torch.equal(factor(1), factor(1)) and not torch.equal(factor(1), factor(2))


def test_chosen_targets(models):
    model = load(models["llama"], "lora", targets=["q_proj", "mlp.up_proj"])
    assert {name.split(".")[-4] for name, w in model.named_parameters() if w.requires_grad} == {"q_proj", "up_proj"}
    for wrong in ("lm_head", "embed_tokens", "proj"):
        with pytest.raises(UserError, match=f"adapter.targets: '{wrong}'.*q_proj"):
            load(models["llama"], "lora", targets=["q_proj", wrong])


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda m: edit(m / "config.json", num_hidden_layers=3), "would be random"),
        (lambda m: edit(m / "config.json", intermediate_size=48), "would be random"),
        (lambda m: edit(m / "config.json", model_type="t5"), "causal language model"),
        (lambda m: edit(m / "config.json", quantization_config={"quant_method": "awq"}), "already quantised"),
        (lambda m: (m / "config.json").write_text("{"), "not valid JSON"),
        (lambda m: (m / "config.json").rename(m / "other.json"), "no config.json"),
        (lambda m: (m / "model.safetensors").unlink(), "weights did not load"),
        (lambda m: (m / "model.safetensors").write_bytes(b"half"), "weights did not load"),
        (lambda m: [file.unlink() for file in m.glob("tokenizer*")], "no tokenizer"),
        (shutil.rmtree, "not a folder"),
    ],
)
def test_broken_folders(models, tmp_path, damage, message):
    folder = shutil.copytree(models["llama"], tmp_path / "m")
    damage(folder)
    with pytest.raises(UserError, match=message) as caught:
        describe_model(ModelConfig(str(folder)))
        load(folder)
    assert "\n" not in str(caught.value)


def test_run_folder_points_to_its_model(tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(UserError, match=f"use {tmp_path}/model"):
        describe_model(ModelConfig(str(tmp_path)))


def test_adapter_saved_by_peft(models, tmp_path):
    from peft import LoraConfig, get_peft_model

    base = AutoModelForCausalLM.from_pretrained(models["qwen2"])
    theirs = get_peft_model(base, LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()
    theirs.save_pretrained(tmp_path)
    expected = theirs(input_ids=IDS).logits
    torch.testing.assert_close(load(tmp_path)(input_ids=IDS).logits, expected, atol=1e-4, rtol=0)
    assert len(describe_model(ModelConfig(str(tmp_path))).stop_ids) == 2

    file = tmp_path / "adapter_model.safetensors"
    weights = load_file(file)
    save_file({k.replace(".layers.", ".language_model.layers."): v for k, v in weights.items()}, file)
    torch.testing.assert_close(load(tmp_path)(input_ids=IDS).logits, expected, atol=1e-4, rtol=0)
    save_file({k.replace("v_proj", "other"): v for k, v in weights.items()}, file)
    with pytest.raises(UserError, match="does not fit"):
        load(tmp_path)
    for base, message in ((tmp_path / "gone", "is not there"), (tmp_path, "its own base")):
        edit(tmp_path / "adapter_config.json", base_model_name_or_path=str(base))
        with pytest.raises(UserError, match=message):
            load(tmp_path)
