"""Tiny seeded models of the real classes, saved as their Hub repositories are, with a tokenizer built offline."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

KINDS = ("llama", "qwen2", "qwen3", "qwen3_5", "gemma3n", "gpt2")
TOKENS, VOCABULARY = 270, 288

LLAMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content | trim + '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
)
CHATML_TEMPLATE = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nBe helpful.<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# Only the last turn keeps its think block, so a longer conversation rewrites the earlier turns.
THINKING_TURNS = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}"
    "{% if loop.last %}{% set thought = parts[0].split('<think>')[-1] if parts | length > 1 else '' %}"
    "{{ '<think>\n' + thought | trim + '\n</think>\n\n' }}{% endif %}{{ parts[-1] | trim }}"
    "{% else %}{{ m.content | trim }}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}"
)
QWEN3_TEMPLATE = (
    THINKING_TURNS + "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}{% endif %}"
)
QWEN3_5_TEMPLATE = THINKING_TURNS + "{{ '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' }}{% endif %}"
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for m in (messages[1:] if system else messages) %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{{ '<start_of_turn>' + ('user' if m.role == 'user' else 'model') + '\n' + (system if loop.first else '') }}"
    "{{ m.content | trim + '<end_of_turn>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"
)
PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | title + ': ' + m.content + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)

QWEN = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
LLAMA = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
GEMMA = ["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>"]
# kind → special tokens, BOS, EOS, pad, the stop tokens that the model's own configs list, template
TOKENIZERS = {
    "llama": (LLAMA, LLAMA[0], LLAMA[4], None, [LLAMA[1], LLAMA[4]], LLAMA_TEMPLATE),
    "qwen2": (QWEN, None, QWEN[0], QWEN[0], [QWEN[0]], CHATML_TEMPLATE),
    "qwen3": (QWEN, None, QWEN[2], QWEN[0], [QWEN[2], QWEN[0]], QWEN3_TEMPLATE),
    "qwen3_5": (QWEN, None, QWEN[2], QWEN[0], [QWEN[0]], QWEN3_5_TEMPLATE),
    "gemma3n": (GEMMA, "<bos>", "<eos>", "<pad>", ["<eos>", "<end_of_turn>"], GEMMA_TEMPLATE),
    "gpt2": (QWEN[:1], None, QWEN[0], None, QWEN[:1], PLAIN_TEMPLATE),
}

DENSE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
CONFIGS = {
    "llama": DENSE,
    "qwen2": DENSE | {"tie_word_embeddings": True},
    "qwen3": DENSE | {"head_dim": 16},
    "qwen3_5": DENSE
    | {
        "head_dim": 32,
        "tie_word_embeddings": True,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [2, 1, 1],
        },
    },
    "gemma3n": DENSE
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 16,
        "head_dim": 8,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
        "final_logit_softcapping": 5.0,  # low enough to bend these small logits
    },
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 1024},
}
# These further kinds are not in KINDS, so only the tests that name them run on them.
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT = {"shared_expert_intermediate_size": 64}
CONFIGS |= {
    "gemma3_text": DENSE
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 16,
        "head_dim": 8,
        "query_pre_attn_scalar": 24,
    },
    "qwen2_moe": DENSE | EXPERTS | SHARED_EXPERT,
    "qwen3_moe": CONFIGS["qwen3"] | EXPERTS | {"norm_topk_prob": True},
    "qwen3_5_moe_text": CONFIGS["qwen3_5"] | EXPERTS | SHARED_EXPERT,
    "mixtral": DENSE | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "gemma2": DENSE
    | {"sliding_window": 16, "head_dim": 8, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gpt_oss": DENSE | {"sliding_window": 16, "head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mistral": DENSE | {"sliding_window": 16},
    "granite": DENSE | {"logits_scaling": 2.0, "attention_multiplier": 0.3},
    "phi": DENSE,
    "lfm2": DENSE | {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": DENSE
    | {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "lm_head_multiplier": 0.5},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "minimax": DENSE | {"head_dim": 8, "num_local_experts": 4, "block_size": 16},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 8},
    "bert": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4},
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2},
    "llama4_text": DENSE
    | {
        "head_dim": 8,
        "intermediate_size_mlp": 64,
        "num_local_experts": 4,
        "attention_chunk_size": 16,
        "no_rope_layers": [1, 0],
    },
    "granitemoe": DENSE | {"num_local_experts": 8, "logits_scaling": 2.0, "attention_multiplier": 0.3},
    "olmoe": DENSE | {"num_experts": 8, "num_experts_per_tok": 2},
}
TOKENIZERS |= {kind: TOKENIZERS["gemma3n" if "gemma" in kind else "qwen2"] for kind in CONFIGS if kind not in KINDS}
# kind → what the multimodal config adds, and weights of the parts that a text model must leave out
MULTIMODAL = {
    "qwen3_5": (
        {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "vision_config": {
                "depth": 1,
                "hidden_size": 8,
                "intermediate_size": 8,
                "num_heads": 1,
                "out_hidden_size": 32,
            },
        },
        ["model.visual.merger.norm.weight", "mtp.norm.weight"],
    ),
    "gemma3n": (
        {
            "architectures": ["Gemma3nForConditionalGeneration"],
            "vision_config": {"model_type": "gemma3n_vision", "architecture": "mobilenetv5_300m_enc"},
            "audio_config": {"model_type": "gemma3n_audio"},
        },
        [
            "model.vision_tower.timm_model.conv_stem.bn.weight",
            "model.audio_tower.conformer.0.norm.weight",
            "model.embed_vision.hard_embedding_norm.weight",
            "model.language_model.layers.3.self_attn.k_norm.weight",
        ],
    ),
}


def make_tokenizer(kind="llama"):
    """One id a byte, then the family's special tokens."""
    special, bos, eos, pad, _, template = TOKENIZERS[kind]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    if kind in ("qwen3", "qwen3_5"):
        backend.add_tokens(["<think>", "</think>"])
    backend.add_special_tokens([f"<|reserved_{index}|>" for index in range(TOKENS - backend.get_vocab_size())])
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, pad_token=pad, chat_template=template
    )


def make_model(folder, kind="llama", **config_changes) -> Path:
    """Save a model and its tokenizer in `folder`. The changes apply to the text config."""
    folder = Path(folder)
    tokenizer = make_tokenizer(kind)
    stops = tokenizer.convert_tokens_to_ids(TOKENIZERS[kind][4])
    ids = {
        "bos_token_id": tokenizer.bos_token_id,
        "pad_token_id": tokenizer.pad_token_id if kind == "gemma3n" else None,
        "eos_token_id": stops[0],
    }
    settings = CONFIGS[kind] | ids | {"vocab_size": VOCABULARY} | config_changes
    config = AutoConfig.for_model(f"{kind}_text" if kind in MULTIMODAL else kind, **settings)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for name, weight in model.named_parameters():
            if weight.ndim == 1:  # norms and biases start at 1 or 0, where a fault that forgets them hides
                weight.add_(0.2 * torch.randn_like(weight))
            else:
                weight.normal_(0, 0.25 if "embed" in name or "wte" in name or "lm_head" in name else 0.2)
    tokenizer.save_pretrained(folder)
    if kind in MULTIMODAL:
        save_multimodal(model, kind, folder)
    else:
        model.save_pretrained(folder)
    if kind != "qwen3_5":  # its repository has no generation config
        GenerationConfig(**ids | {"eos_token_id": stops}).save_pretrained(folder)
    return folder


def save_multimodal(model, kind, folder):
    outer, others = MULTIMODAL[kind]
    weights = {name.replace("model.", "model.language_model.", 1): w.data for name, w in model.named_parameters()}
    save_file(weights | {name: torch.ones(8) for name in others}, folder / "model.safetensors", {"format": "pt"})
    config = outer | {
        "model_type": kind,
        "text_config": json.loads(model.config.to_json_string()),
        "tie_word_embeddings": model.config.tie_word_embeddings,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
