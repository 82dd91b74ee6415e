"""The sections that say which model is trained, and on what: `model`, `teacher`, `adapter` and `hardware`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.config.facts import INCIDENTAL, PER_LAUNCH, RESUME, Section, key, when
from trainer.config.ranges import BelowOne, Count, Name, Names, Positive, Texts
from trainer.config.reading import NO_MICRO_BATCHES, NO_MODEL, NO_SAMPLING, NO_STEPS, NO_TRAINING, NOT_ADAMW, REPLAYED

if TYPE_CHECKING:
    from trainer.config.root import Config

CHATML_TOOLS = "chatml_tools"  # This is the one value of `model.chat_template` that is not a file.
PAGED_CANNOT_SHARD = "hardware.optimizer=paged_8bit cannot be sharded; set it to fused, or set hardware.strategy=ddp"


@dataclass
class ModelConfig(Section):
    # A resume compares the weights and the template themselves, so the keys that name them may change.
    name: Name = key(
        "Qwen/Qwen2.5-Math-1.5B",
        "The model to start from: a Hub id, a folder, an adapter or a run's checkpoint",
        may_differ=RESUME,
        input="model",
    )
    revision: Name | None = key(
        None,
        "The model's branch, tag or commit on the Hub",
        unread=[when(lambda config: Path(config.model.name).is_dir(), "model.name is a folder")],
        may_differ=RESUME,
    )
    stop_tokens: Texts = key([], "Single tokens that end a completion, as well as the model's own")
    fast: bool = key(True, "Use Tether's fast path; false takes the plain transformers path", may_differ=RESUME)
    chat_template: Name | None = key(
        None, "A Jinja file, or `chatml_tools`, to replace the model's chat template", may_differ=RESUME, input="file"
    )


NO_TEACHER = when(lambda config: not config.teacher.name, "teacher.name is null")
LOCAL_TEACHER = when(lambda config: Path(str(config.teacher.name)).is_dir(), "teacher.name is a folder")


@dataclass
class TeacherConfig(Section):
    name: Name | None = key(
        None, "The model that scores the samples of `method=distill`, named as in `model.name`", input="model"
    )
    revision: Name | None = key(
        None, "The teacher's branch, tag or commit on the Hub", unread=[NO_TEACHER, LOCAL_TEACHER]
    )


@dataclass
class AdapterConfig(Section):
    name: str = key("none", "The kind of adapter, which `adapter=` sets", choices=("none", "lora", "qlora"))
    rank: Count = key(16, "LoRA's rank", unread=[NO_TRAINING])
    alpha: Positive = key(32.0, "LoRA's update is scaled by `alpha / rank`", unread=[NO_TRAINING])
    dropout: BelowOne = key(0.0, "LoRA's dropout, which applies only in SFT", unread=[NO_TRAINING])
    targets: Names | None = key(
        None, "The endings of the names of the layers to adapt; null is attention and the MLP", unread=[NO_TRAINING]
    )
    merge: bool = key(
        True, "Export merged weights as well as the adapter", unread=[NO_STEPS, NO_MODEL], may_differ=INCIDENTAL
    )


NO_SAMPLER = [NO_SAMPLING, REPLAYED]
ON_CPU = when(lambda config: config.hardware.device == "cpu", "hardware.device is cpu")
PLAIN_PATH = when(lambda config: not config.model.fast, "model.fast is false")
NAMED_KERNELS = when(
    lambda config: config.hardware.kernels in ("torch", "triton"), "hardware.kernels names the back end"
)
OWN_MICRO_BATCH = when(lambda config: config.train.micro_batch_tokens, "train.micro_batch_tokens takes its place")


@dataclass
class HardwareConfig(Section):
    device: str = key("auto", "The device to run on", choices=("auto", "cpu", "cuda"))
    precision: str = key(
        "auto", "The type to compute in; trained weights stay in fp32", choices=("auto", "fp32", "bf16", "fp16")
    )
    attention: str = key(
        "auto", "The attention kernel", choices=("auto", "sdpa", "flash_attention_2", "flash_attention_3")
    )
    optimizer: str = key(
        "auto", "AdamW's kernel", choices=("auto", "fused", "paged_8bit"), unread=[NO_TRAINING, NOT_ADAMW]
    )
    gradient_checkpointing: bool = key(
        False, "Save memory, and make updates about a third slower", unread=[NO_TRAINING], may_differ=PER_LAUNCH
    )
    strategy: str = key(
        "ddp",
        "How several ranks share the model",
        choices=("ddp", "fsdp2"),
        unread=[NO_TRAINING],
        may_differ=PER_LAUNCH,
    )
    sample_rows: Count = key(512, "The most completions to decode at once", unread=NO_SAMPLER, may_differ=PER_LAUNCH)
    cache_gb: Positive | None = key(
        None,
        "The size of the KV cache in GB; null is 80% of a GPU's free memory, or 2 GB on a CPU",
        unread=NO_SAMPLER,
        may_differ=PER_LAUNCH,
    )
    cuda_graphs: bool = key(
        True, "Replay decode steps as CUDA graphs", unread=[*NO_SAMPLER, ON_CPU], may_differ=INCIDENTAL
    )
    compile: bool = key(
        False,
        "Compile the torch back end, which needs a C++ compiler; the gain has not been measured",
        unread=[PLAIN_PATH],
        may_differ=INCIDENTAL,
    )
    native: bool = key(
        True, "Let `kernels=auto` choose the `cpu` back end", unread=[PLAIN_PATH, NAMED_KERNELS], may_differ=INCIDENTAL
    )
    kernels: str = key(
        "auto", "The back end of the fast path", choices=("auto", "torch", "cpu", "triton"), may_differ=PER_LAUNCH
    )
    pass_tokens: Count | None = key(
        None,
        "The default of `train.micro_batch_tokens` on the fast path, unless the model is sharded",
        unread=[NO_MICRO_BATCHES, OWN_MICRO_BATCH, PLAIN_PATH],
        may_differ=PER_LAUNCH,
    )

    def faults(self, config: "Config") -> Iterator[str]:
        if self.attention.startswith("flash") and self.device == "cpu":
            yield f"hardware.attention={self.attention} needs a GPU; set hardware.attention=sdpa"
        if self.attention.startswith("flash") and self.precision == "fp32":
            yield f"hardware.attention={self.attention} takes only bf16 and fp16; with fp32 set it to sdpa"
        if self.kernels == "cpu" and not self.native:
            yield "hardware.native=false turns off what hardware.kernels=cpu asks for; leave one of them out"
        if self.strategy == "fsdp2" and config.command != "evaluate":
            if config.adapter.name == "qlora":
                yield "hardware.strategy=fsdp2 cannot shard the 4-bit weights of adapter=qlora; use adapter=lora or ddp"
            if self.optimizer == "paged_8bit":
                yield PAGED_CANNOT_SHARD
