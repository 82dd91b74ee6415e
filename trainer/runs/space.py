"""The disk space that a run will need, which is worked out before any weights load."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from evaluation.files.rollouts import step_files
from rewards.errors import UserError
from trainer.config import Config
from trainer.model import ModelInfo
from trainer.model.adapters import find_targets
from trainer.model.load import empty_model
from trainer.system.disk import numbered

MARGIN = 1.02  # This leaves room for the samples, the tokenizer and the report.
TIMED = 3  # Of the checkpoints that the clock asks for, two are kept while a third is written.
TOKEN_BYTES, PROMPT_TOKENS = 16, 512  # These generous sizes keep a short run from asking for all of `rollouts_gb`.
REMEDY = "free some space, set output_dir on a larger disk, or save less with adapter=lora or the checkpoint.* keys"


@dataclass(frozen=True)
class Space:
    """All sizes are in bytes."""

    checkpoint: int  # The size of one checkpoint.
    checkpoints: int  # The most checkpoints that are on the disk at once.
    model: int  # The size of one exported model.
    models: int
    download: int  # The size of the starting weights, if they must still be fetched to the same disk.
    reused: int  # What the folder's checkpoints and models take already. The counts above include them.
    free: int
    rollouts: int = 0  # The most that `rollouts/` may still grow by.

    @property
    def needed(self) -> int:
        return (
            max(0, int(MARGIN * (self.checkpoint * self.checkpoints + self.model * self.models)) - self.reused)
            + self.download
            + self.rollouts
        )

    def __str__(self) -> str:
        parts = [
            f"{self.checkpoints} × {_size(self.checkpoint)} of checkpoints",
            f"{self.models} × {_size(self.model)} of models",
        ]
        parts += [f"{_size(self.rollouts)} of rollouts"] if self.rollouts else []
        parts += [f"{_size(self.download)} to download"] if self.download else []
        held = f", less {_size(self.reused)} that it has written" if self.reused else ""
        return f"the run needs {_size(self.needed)} of disk ({', '.join(parts)}{held}), and {_size(self.free)} are free"


def check_space(config: Config, info: ModelInfo, kernel: str, steps: int) -> None:
    if (space := measure_space(config, info, kernel, steps)).needed > space.free:
        raise UserError(f"{config.output_dir}: {space}; {REMEDY}")


def measure_space(config: Config, info: ModelInfo, kernel: str, steps: int) -> Space:
    """`kernel` is the value of `hardware.optimizer`, and `steps` is the step at which the run ends."""
    folder, saving, model = Path(str(config.output_dir)), config.checkpoint, empty_model(info.config)
    weights = sum(parameter.numel() for parameter in model.parameters())
    matrices, others = _trained(model, config)
    moments = 2 if kernel == "paged_8bit" else 8  # The embeddings' moments take 8 bytes under either kernel.
    checkpoint = 4 * (matrices + others) + (moments if config.optim.name == "adamw" else 4) * matrices + 8 * others
    export = 4 * (matrices + others) + 4 * weights * (config.adapter.name != "none" and config.adapter.merge)

    every, saved = config.eval.every, numbered(folder / "checkpoints")
    done, intervals = max(saved, default=0), [saving.every, every] if saving.every else []
    scheduled = {steps, *(step for one in intervals if one for step in range(one, steps, one) if step > done)}
    to_write = min(len(scheduled) + TIMED * (saving.minutes != 0), steps - done)
    # The newest checkpoint stays until the next one is whole, so even `keep=1` needs room for two.
    checkpoints = min(max(saving.keep, 2), len(saved) + to_write)
    evaluations = 1 + config.train.baseline + ((steps - 1) // every if every else 0)
    models = {"none": 0, "last": 1, "best": 1 + min(evaluations, 3), "all": 1 + evaluations}[saving.models]

    base, disk = info.sources[0], next(place for place in (folder, *folder.parents) if place.exists())
    to_fetch = base.revision and not any(base.folder.glob("*.safetensors")) and not any(base.folder.glob("*.bin"))
    download = 2 * weights if to_fetch and base.folder.stat().st_dev == disk.stat().st_dev else 0
    # An earlier model/ stays until its successor is whole, and so frees nothing.
    files = [
        file
        for pattern in ("checkpoints/step-*/*", "checkpoints/.draft/*", "eval/*/model/*")
        for file in folder.glob(pattern)
    ]
    usage = shutil.disk_usage(disk)
    free = usage.free if usage.total else 2**63  # Some network file systems report no size at all.
    reused, rollouts = sum(file.stat().st_size for file in files), _rollouts(config, folder, steps - done)
    return Space(checkpoint, checkpoints, export, models, download, reused, free, rollouts)


def _rollouts(config: Config, folder: Path, steps_left: int) -> int:
    if config.command == "sft":
        return 0
    prompts, size, tokens = (
        max(getattr(one, key) or 0 for one in (config.rollout, *config.curriculum.stages))
        for key in ("prompts", "group_size", "max_new_tokens")
    )
    most = steps_left * (1 + config.rollout.resample) * prompts * size * (tokens + PROMPT_TOKENS) * TOKEN_BYTES
    room = config.checkpoint.rollouts_gb * 1e9 - sum(path.stat().st_size for path in step_files(folder).values())
    return max(0, int(min(most, room)))


def _trained(model: nn.Module, config: Config) -> tuple[int, int]:
    """Count the trained numbers in the hidden matrices, and those in all the other parameters."""
    if config.adapter.name != "none":
        shapes = [model.get_parameter(f"{name}.weight").shape for name in find_targets(model, config.adapter.targets)]
        return config.adapter.rank * sum(map(sum, shapes)), 0
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    tables |= {parameter for name, parameter in model.named_parameters() if name.startswith("lm_head")}
    matrices = sum(one.numel() for one in model.parameters() if one.ndim == 2 and one not in tables)
    return matrices, sum(one.numel() for one in model.parameters()) - matrices


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
