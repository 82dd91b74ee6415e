"""Load the text-only causal LM, with fp32 weights wherever they train."""

import copy
import importlib.util
import logging
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, BitsAndBytesConfig
from transformers.utils import logging as transformers_logging

from rewards.errors import UserError
from trainer.config import AdapterConfig, ModelConfig, check_value
from trainer.model.adapters import (
    add_lora,
    default_targets,
    is_tied,
    linear_layers,
    lora_config,
    merge,
    merge_saved,
    round_as,
    saved_factors,
    table_names,
)
from trainer.model.describe import text_config
from trainer.model.files import CHECKPOINT_WEIGHTS, Source, deciding, fetch_weights, find_sources, read_json
from trainer.model.plain.experts import fp32_experts
from trainer.system.downloads import one_line
from trainer.system.hardware import DTYPES

log = logging.getLogger(__name__)

# These patterns rename the weights of a multimodal model to those of its text-only class.
TEXT_WEIGHTS = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}


def load_model(
    config: ModelConfig,
    adapter: AdapterConfig,
    *,
    frozen_dtype: torch.dtype,
    device: torch.device | str,
    trainable: bool = True,
) -> nn.Module:
    """Load the model in eval mode. With `trainable=False` all of it is frozen, and no new adapter is added."""
    check_value("adapter.name", adapter.name)
    sources = find_sources(config)
    # AdamW's small steps round away in half precision, and the gradient scaler refuses fp16 weights.
    dtype = torch.float32 if trainable and adapter.name == "none" else frozen_dtype
    options = four_bit_options(sources[0], dtype, device) if adapter.name == "qlora" else {}
    model = load_merged(sources, dtype, **options).requires_grad_(trainable and adapter.name == "none")
    for name, module in model.named_modules():
        if name.endswith("embed_tokens_per_layer"):
            module.register_forward_pre_hook(text_ids_only)
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # bitsandbytes would otherwise repack the weight in eval mode, into a form that has no gradient.
            module.support_avx512bf16_for_cpu = False
    if trainable and adapter.name != "none":
        model = add_lora(model, adapter)
    return model.to(device).eval()


def load_merged(sources: list[Source], dtype: torch.dtype, **options: Any) -> Any:
    """Load the base model with every saved adapter merged in. The merge is in fp32, where a small change survives."""
    base, (first, *adapters) = sources[0], deciding(sources)
    for source in (first, *adapters):
        fetch_weights(source)
    start = {"state_dict": checkpoint_weights(sources[: sources.index(first) + 1])} if first.run else {}
    if not adapters:
        return read_weights(base, dtype, **start, **options)
    model = read_weights(base, torch.float32, **start)
    for source in adapters:
        below = sources[: sources.index(source)]
        model = merge_checkpoint(model, source, below) if source.run else merge_saved(model, source.folder)
    return read_weights(base, dtype, state_dict=model.state_dict(), **options)


def checkpoint_weights(sources: list[Source]) -> dict[str, Tensor]:
    """Read the full checkpoint that ends `sources`. It holds no buffers, so those come from the sources below it."""
    *below, checkpoint = sources
    shell, weights = empty_model(text_config(below[0])), load_file(checkpoint.folder / CHECKPOINT_WEIGHTS)
    if buffers := shell.state_dict().keys() & dict(shell.named_buffers()).keys():
        weights |= {name: one for name, one in load_merged(below, torch.float32).named_buffers() if name in buffers}
    return weights


def merge_checkpoint(model: Any, source: Source, below: list[Source]) -> Any:
    """Merge a LoRA run's checkpoint into `model`, as that run's export would."""
    assert source.run is not None
    adapter = AdapterConfig(**source.run["adapter"])
    if adapter.name == "qlora":
        dtype = DTYPES[source.run["run"]["hardware"]["precision"]]
        round_as(model, load_merged(below, dtype, **four_bit_options(below[0], dtype, "cpu")))
    factors = saved_factors(load_file(source.folder / CHECKPOINT_WEIGHTS))
    return merge(model, lora_config(model, adapter), factors, source.folder)


def read_weights(source: Source, dtype: torch.dtype, **options: Any) -> Any:
    """Build the model of `source` from its files, or from `options['state_dict']`. Refuse any missing weight."""
    config = text_config(source)
    # Otherwise transformers downloads kernels from the Hub for a model on a GPU, at load and at each `train()`.
    options["use_kernels"] = False
    folder = None if "state_dict" in options else source.folder
    if folder is None:
        options["state_dict"] = fit_config(config, options["state_dict"])
    elif read_json(folder / "config.json")["model_type"] != config.model_type:
        options["key_mapping"] = TEXT_WEIGHTS
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # transformers would list every weight of the towers that is left out.
    try:
        with torch.random.fork_rng(devices=[]):  # Some classes draw weights that are then replaced.
            model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
                folder, config=config, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"model.name={source.name}: its weights did not load ({one_line(error)}); save or download it again"
        ) from error
    finally:
        transformers_logging.set_verbosity(verbosity)
    if absent := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        raise UserError(
            f"model.name={source.name}: {len(absent)} weights, such as {absent[0]}, are missing or do not fit its "
            "config.json, and would be random; name a complete causal language model"
        )
    model.config.tie_word_embeddings = is_tied(model)  # A file may hold a head of its own, whatever its config says.
    return model


def fit_config(config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fit `config` to weights whose embeddings an adapter may have resized or untied. Return the weights to load."""
    embeddings, head = (f"{name}.weight" for name in table_names(empty_model(config)))
    config.vocab_size = len(weights[embeddings])
    config.tie_word_embeddings = head not in weights or weights[head].data_ptr() == weights[embeddings].data_ptr()
    return {name: weight for name, weight in weights.items() if name != head or not config.tie_word_embeddings}


def empty_model(config: Any) -> Any:
    """Build the model's modules on the meta device, where they take no memory."""
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](copy.deepcopy(config))


def four_bit_options(source: Source, dtype: torch.dtype, device: torch.device | str) -> dict[str, Any]:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError("adapter=qlora needs bitsandbytes; run `pip install bitsandbytes`, or use adapter=lora")
    model = empty_model(text_config(source))
    if experts := sum(getattr(*one).numel() for one in fp32_experts(model.float())):
        share = experts / model.num_parameters()
        log.warning("adapter=qlora cannot quantise the fused experts, which are %.0f%% of the weights", 100 * share)
    quantised = set(default_targets(model))
    quantisation = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[name for name in linear_layers(model) if name not in quantised],
    )
    return {"quantization_config": quantisation, "device_map": {"": device}}


def text_ids_only(embedding: nn.Embedding, inputs: tuple[Tensor]) -> Tensor:
    """Map Gemma 3n's image and audio ids, which a policy may draw, to row 0, as its multimodal class does."""
    return inputs[0].where(inputs[0] < embedding.num_embeddings, 0)
