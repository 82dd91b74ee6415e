"""Whatever adapter is loaded, the policy and the saved model give the logits that peft gives."""

import shutil

import peft
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from rewards.errors import UserError
from tests.parts import run
from tests.tiny import TOKENS, VOCABULARY
from trainer.config import AdapterConfig, Config, HardwareConfig, ModelConfig
from trainer.model import describe_model, export_model, load_model
from trainer.model.policy import trainable
from trainer.runs.beginning import plan_runtime
from trainer.types import Completion

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BOTH = ["embed_tokens", "lm_head"]


def lora(*targets, **options):
    return lambda: LoraConfig(r=2, target_modules=["v_proj", *targets], task_type="CAUSAL_LM", **options)


# name → the adapter's config, and the number of tokens that its author added
ADAPTERS = {
    "both saved": (lora(modules_to_save=BOTH), 0),
    "both saved, tied": (lora(modules_to_save=BOTH, ensure_weight_tying=True), 0),
    "head saved": (lora(modules_to_save=["lm_head"]), 0),
    "embeddings saved": (lora(modules_to_save=["embed_tokens"]), 0),
    "norms saved, biases": (lora(modules_to_save=["norm"], bias="all"), 0),
    "on the head": (lora("lm_head"), 0),
    "on the embeddings": (lora("embed_tokens"), 0),
    "on both": (lora(*BOTH), 0),
    "on both, tied": (lora(*BOTH, ensure_weight_tying=True), 0),
    "dora, rslora": (lora("lm_head", use_dora=True, use_rslora=True, rank_pattern={"v_proj": 3}), 0),
    "some tokens": (lora(trainable_token_indices=[3, 40]), 0),
    "ia3": (lambda: peft.IA3Config(target_modules=["v_proj", "lm_head"], feedforward_modules=[]), 0),
    "grown": (lora(), 30),
    "grown, both saved": (lora(modules_to_save=BOTH), 30),
    "grown, head saved": (lora(modules_to_save=["lm_head"]), 30),
    "grown, on both": (lora(*BOTH), 30),
    "grown, new tokens": (lora(trainable_token_indices=list(range(TOKENS, TOKENS + 30))), 30),
    "shrunk, both saved": (lora(modules_to_save=BOTH), 2),  # the base pads its table beyond the tokenizer
}
QUICK = ("both saved", "on the head", "on the embeddings", "grown", "grown, new tokens", "shrunk, both saved")


@torch.no_grad()
def make_adapter(base, folder, config, added=0, **saving):
    torch.manual_seed(0)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    if added:
        tokenizer.add_tokens([f"<new{n}>" for n in range(added)])
        model.resize_token_embeddings(len(tokenizer))
        tokenizer.save_pretrained(folder)
    model = get_peft_model(model, config).eval()
    for _, weight in trainable(model):
        weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder, **saving)
    return model


def some_ids(added=0):
    return torch.tensor([[3, 40, TOKENS + added - 1, *range(7, 260, 13)]])


@torch.no_grad()
def assert_faithful(folder, theirs, ids, scratch, trained=("none", "lora")):
    expected, config = theirs(input_ids=ids).logits, ModelConfig(str(folder))
    completion, logp = Completion(tuple(ids[0, :1].tolist()), ids[0, 1:].tolist()), expected[0, :-1].log_softmax(1)
    for fast in (True, False):
        hardware = HardwareConfig("cpu", "fp32", kernels="torch" if fast else "auto")
        policy = plan_runtime(Config(model=ModelConfig(str(folder), fast=fast), hardware=hardware)).model.load_frozen()
        every = torch.arange(logp.shape[1]).expand_as(logp)
        torch.testing.assert_close(policy([completion], every)[0], logp, atol=2e-4, rtol=0)
    for adapter in map(AdapterConfig, trained):
        model = load_model(config, adapter, frozen_dtype=torch.float32, device="cpu")
        weights = {name: weight.data for name, weight in trainable(model)}
        export_model(model, describe_model(config), adapter, weights, scratch)
        saved = AutoModelForCausalLM.from_pretrained(scratch / "model")
        torch.testing.assert_close(saved(input_ids=ids).logits, expected, atol=2e-4, rtol=0)
    return saved


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ADAPTERS]
)
@pytest.mark.parametrize("kind", ["qwen2", pytest.param("llama", marks=pytest.mark.slow)])  # tied, and not
def test_policy_and_export_equal_peft(tiny, tmp_path, kind, name):
    config, added = ADAPTERS[name]
    theirs = make_adapter(tiny(kind), tmp_path / "theirs", config(), added)
    saved = assert_faithful(tmp_path / "theirs", theirs, some_ids(added), tmp_path)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "model")) == TOKENS + added
    assert saved.config.vocab_size == (TOKENS + added if added else VOCABULARY)
    if kind == "qwen2" and name in ("grown", "some tokens", "both saved, tied"):
        assert saved.config.tie_word_embeddings


@pytest.mark.slow
@pytest.mark.parametrize("kind, table", [("gpt2", "wte"), ("qwen3_5", "embed_tokens")])
def test_other_families(tiny, tmp_path, kind, table):
    config = LoraConfig(r=2, target_modules=[table, "lm_head"])
    theirs = make_adapter(tiny(kind), tmp_path / "theirs", config, 30 * (kind == "gpt2"))
    assert_faithful(tmp_path / "theirs", theirs, some_ids(), tmp_path, ["none"])


def test_a_run_that_learns_nothing_saves_the_source_and_so_does_its_checkpoint(tiny, tmp_path):
    theirs = make_adapter(tiny("qwen2"), tmp_path / "theirs", lora("lm_head")(), 30)
    folder = run(tmp_path / "theirs", tmp_path / "run", "optim.lr=0", "train.steps=1")
    assert_faithful(folder / "model", theirs, some_ids(30), tmp_path, ["none"])
    shutil.rmtree(folder / "model")
    assert_faithful(folder / "checkpoints/step-1", theirs, some_ids(30), tmp_path, ["lora"])


def test_a_head_of_its_own_beats_the_config(tiny, tmp_path):
    """As an earlier peft saved a merged model."""
    file = shutil.copytree(tiny("qwen2"), tmp_path / "theirs") / "model.safetensors"
    weights = load_file(file)
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].flip(0)}, file, {"format": "pt"})
    saved = assert_faithful(file.parent, AutoModelForCausalLM.from_pretrained(file.parent), some_ids(), tmp_path)
    assert not saved.config.tie_word_embeddings


@pytest.mark.parametrize(
    "config, added, message",
    [
        (lora("lm_head"), 30, "holds no embeddings for them"),
        (lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), 0, "cannot be merged"),
        (lora(layer_replication=[(0, 2), (1, 2)]), 0, "cannot be merged"),
        (lora(alora_invocation_tokens=[3]), 0, "cannot be merged"),
        (lora("o_proj", lora_bias=True), 0, "did not load or merge"),
    ],
)
def test_what_no_merge_can_give_is_refused(tiny, tmp_path, config, added, message):
    make_adapter(tiny("qwen2"), tmp_path, config(), added, save_embedding_layers=False)
    with pytest.raises(UserError, match=message):
        load_model(ModelConfig(str(tmp_path)), AdapterConfig(), frozen_dtype=torch.float32, device="cpu")
