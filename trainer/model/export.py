"""Write a run's `model/` and `adapter/`. The live model is only read, so it may be sharded and go on training."""

import copy
import logging
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from rewards.errors import UserError
from trainer.config import AdapterConfig
from trainer.model.adapters import merge_saved, round_as, saved_factors
from trainer.model.describe import ModelInfo
from trainer.model.load import empty_model, load_merged
from trainer.system.disk import sync

log = logging.getLogger(__name__)

# These files are ours even if the new export lacks them, as it may after a change of shards or of adapter.merge.
WEIGHT_FILES = re.compile(r"(adapter_|model[-.]).*(safetensors|json)|config\.json")


def keep_users_files(run_folder: Path, exported: set[str]) -> None:
    """Move aside the files that a user added to the last export, which is about to be replaced."""
    for name in ("adapter", "model"):
        added = [path for path in (run_folder / name).glob("*") if path.name not in exported]
        if added := [path for path in added if not WEIGHT_FILES.fullmatch(path.name)]:
            aside = Path(tempfile.mkdtemp(prefix=f"kept-from-{name}-", dir=run_folder))
            for path in added:
                path.rename(aside / path.name)
            log.warning("%s is written again; the files that were added to it are now in %s", run_folder / name, aside)


def export_model(model: Any, info: ModelInfo, adapter: AdapterConfig, weights: dict[str, Tensor], folder: Path) -> None:
    """Export into the run `folder`. `weights` holds the trainable parameters by name, whole and on the CPU."""
    staging = folder / ".export"
    shutil.rmtree(staging, ignore_errors=True)
    try:
        if adapter.name == "none":
            save_full(assembled(model, info, weights), info, staging / "model")
        elif adapter.merge:
            save_adapter(model, info, weights, staging / "adapter")
            base = load_merged(info.sources, torch.float32)
            if adapter.name == "qlora":
                round_as(base, model)
            save_full(merge_saved(base, staging / "adapter"), info, staging / "model")
        else:
            save_adapter(model, info, weights, staging / "model")
        sync(*staging.rglob("*"))
        keep_users_files(folder, {path.name for path in staging.glob("*/*")})
        for name in ("adapter", "model"):
            if (folder / name).exists():
                (folder / name).rename(staging / f"old-{name}")
            if (staging / name).exists():
                (staging / name).rename(folder / name)
    except SafetensorError as error:  # safetensors raises this in place of an OSError.
        raise UserError(f"cannot write {folder / 'model'} ({error}); free some space and run again") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def assembled(model: Any, info: ModelInfo, weights: dict[str, Tensor]) -> Any:
    """Build a fresh model around `weights`, so that nothing the run set on the live model reaches the export."""
    config = copy.deepcopy(info.config)
    # Loading may have changed these two, for an adapter that added tokens or a file with a head of its own.
    config.update({key: getattr(model.config, key) for key in ("vocab_size", "tie_word_embeddings")})
    fresh = empty_model(config)
    names: dict[int, str] = {}
    saved = fresh.state_dict().keys()
    state = {name: buffer.cpu() for name, buffer in model.named_buffers() if name in saved}
    for name, parameter in fresh.named_parameters(remove_duplicate=False):
        state[name] = weights[names.setdefault(id(parameter), name)]  # A tied weight comes under its first name.
    fresh.load_state_dict(state, assign=True)
    fresh.tie_weights()
    return fresh.float()


def save_full(model: Any, info: ModelInfo, folder: Path) -> None:
    model.generation_config = generation_config(info)
    model.save_pretrained(folder)
    info.tokenizer.save_pretrained(folder)


def save_adapter(model: Any, info: ModelInfo, weights: dict[str, Tensor], folder: Path) -> None:
    config = copy.deepcopy(model.peft_config["default"])
    config.base_model_name_or_path, config.revision = info.sources[-1].name, info.sources[-1].revision
    config.inference_mode = True
    config.save_pretrained(str(folder))
    save_file(saved_factors(weights), folder / "adapter_model.safetensors", {"format": "pt"})
    generation_config(info).save_pretrained(folder)
    info.tokenizer.save_pretrained(folder)


def generation_config(info: ModelInfo) -> Any:
    """Hold the run's stop ids and no sampling settings, since the run did not use those of the base model."""
    bos, pad = info.tokenizer.bos_token_id, info.tokenizer.pad_token_id
    return GenerationConfig(bos_token_id=bos, eos_token_id=list(info.stop_ids) or None, pad_token_id=pad)
