"""Learn from a model's small files what a run must know before it loads any weights."""

from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_TYPES

from rewards.errors import UserError
from trainer.config import ModelConfig
from trainer.model.files import Source, find_sources, read_json
from trainer.model.templates import set_template, turn_ends
from trainer.model.tokenizer import load_tokenizer

FP16_UNSAFE = ("gemma3", "qwen3_5")  # Model types that begin like this have activations that overflow fp16.


@dataclass(frozen=True)
class ModelInfo:
    tokenizer: Any
    config: Any  # This is the *text config*: transformers' config of the language model, without any towers.
    stop_ids: tuple[int, ...]
    max_positions: int | None
    fp16_safe: bool
    sources: list[Source]  # Their revisions are pinned, so an export hours later merges into the same weights.
    tools: tuple[dict[str, Any], ...] = ()  # The chat template is given these tools' schemas.


def describe_model(config: ModelConfig) -> ModelInfo:
    sources = find_sources(config)
    text = text_config(sources[0])
    tokenizer = load_tokenizer(sources, text)
    # A checkpoint keeps the chat template that its run was given.
    trained_with = [source.run["model"].get("chat_template") for source in sources if source.run]
    if template := config.chat_template or next(filter(None, reversed(trained_with)), None):
        set_template(tokenizer, template)
    if len(sources) > 1:  # An adapter may have added tokens.
        text.vocab_size = max(text.vocab_size, len(tokenizer))
    return ModelInfo(
        tokenizer=tokenizer,
        config=text,
        stop_ids=stop_ids(config, sources, text, tokenizer),
        max_positions=getattr(text, "max_position_embeddings", None),
        fp16_safe=not text.model_type.startswith(FP16_UNSAFE),
        sources=sources,
    )


def text_config(source: Source) -> Any:
    """Read the language model's config. Those of vision and audio towers are never built, since some need timm."""
    outer = read_json(source.folder / "config.json")
    if outer.get("quantization_config"):
        raise UserError(f"model.name={source.name} is already quantised; name the original, and use adapter=qlora")
    inner = outer.get("text_config") or {}
    if inner.get("model_type") in CAUSAL_TYPES:
        shared = {key: outer[key] for key in ("tie_word_embeddings",) if key in outer}
        return AutoConfig.for_model(**shared | inner)
    if outer.get("model_type") not in CAUSAL_TYPES or outer.get("is_encoder_decoder"):
        raise UserError(
            f"model.name={source.name} is of type {outer.get('model_type')}, which transformers does not know as a "
            "causal language model; choose another model, or upgrade transformers"
        )
    return AutoConfig.from_pretrained(source.folder, trust_remote_code=False)


def stop_ids(config: ModelConfig, sources: list[Source], text: Any, tokenizer: Any) -> tuple[int, ...]:
    """Collect every id that any of the model's files calls an end. The files often disagree, and list too few."""
    written = tokenizer.convert_tokens_to_ids(turn_ends(tokenizer).stops)
    listed = [tokenizer.eos_token_id, written, getattr(text, "eos_token_id", None)]
    listed += [source.run["run"].get("teacher", {}).get("stop_ids") for source in sources if source.run]
    files = [source.folder / name for source in sources for name in ("config.json", "generation_config.json")]
    listed += [read_json(file).get("eos_token_id") for file in files if file.is_file()]
    ids = [id for entry in listed for id in (entry if isinstance(entry, list) else [entry])]
    of_runs = [token for source in sources if source.run for token in source.run["model"]["stop_tokens"]]
    for token in (*of_runs, *config.stop_tokens):
        encoded = tokenizer.encode(token, add_special_tokens=False)
        if len(encoded) != 1:
            raise UserError(f"model.stop_tokens: {token!r} is not one token of this model; put text in rollout.stop")
        ids += encoded
    return tuple(dict.fromkeys(id for id in ids if id is not None and 0 <= id < len(tokenizer)))
