"""What is measured. Prompts are rendered once, so that every engine gets the very same tokens."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from trainer.config import ModelConfig, PromptConfig, SourceConfig


@dataclass(frozen=True)
class Workload:
    trains: bool
    source: str  # a file in --data, or else the Hub set that stands beside it in SOURCES
    prompts: int
    samples: int
    new_tokens: int
    shots: int = 0
    lora: bool = False
    first_row: int = 0
    updates: int = 1  # A rollout gets one update of GRPO, or several of the default method.


WORKLOADS = {
    "A": Workload(True, "gsm8k_train.jsonl", prompts=4, samples=8, new_tokens=128, shots=2, first_row=1),
    "B": Workload(True, "math_train.jsonl", prompts=4, samples=8, new_tokens=384),
    "B-lora": Workload(True, "math_train.jsonl", prompts=4, samples=8, new_tokens=384, lora=True),
    "A-quatro": Workload(True, "gsm8k_train.jsonl", 4, 8, new_tokens=128, shots=2, first_row=1, updates=4),
    "B-quatro": Workload(True, "math_train.jsonl", 4, 8, new_tokens=384, updates=4),
    "C": Workload(False, "math500.jsonl", prompts=4, samples=64, new_tokens=128),
}
SOURCES = {
    "gsm8k_train.jsonl": SourceConfig("openai/gsm8k", "main"),
    "math_train.jsonl": SourceConfig("DigitalLearningGmbH/MATH-lighteval"),
    "math500.jsonl": SourceConfig("HuggingFaceH4/MATH-500", split="test"),
}


@dataclass
class Job:
    """One engine's run of one workload, in a process of its own."""

    engine: str
    model: str
    prompts: list[str]
    golds: list[str]
    samples: int
    new_tokens: int
    lora: bool = False
    precision: str = "fp32"
    steps: int = 2  # the first is a warm-up
    settings: dict[str, object] = field(default_factory=dict)  # the engine's own
    updates: int = 1  # as in `Workload`


def trl_vllm_settings(on_gpu: bool, longest: int) -> dict[str, object]:
    """Return TRL's settings for a colocated vLLM and sequences of up to `longest` tokens."""
    return {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_enable_sleep_mode": on_gpu,  # This leaves the update room to do without checkpointing.
        "vllm_gpu_memory_utilization": 0.5 if on_gpu else 0.1,
        "vllm_max_model_length": longest,
        "vllm_importance_sampling_correction": False,  # That is a forward pass which Tether's step does not make.
        "per_device_train_batch_size": 4,
        # TRL's weight sync raises on vLLM's CPU build. Leaving it out only shortens TRL's step.
        **({} if on_gpu else {"send_weights": False}),
    }


def render(workload: Workload, model: str, data: Path | None) -> tuple[list[str], list[str], list[int]]:
    """Prompt texts, golds and prompt lengths in tokens."""
    from trainer.data import load_problems
    from trainer.data.prompts import MATHS_SYSTEM, Prompter
    from trainer.model import describe_model

    source = SourceConfig(path=str(data / workload.source)) if data else SOURCES[workload.source]
    problems = load_problems(source, "data")[workload.first_row :]
    shots, problems = problems[: workload.shots], problems[workload.shots :][: workload.prompts]
    config = PromptConfig("few_shot") if shots else PromptConfig("chat", MATHS_SYSTEM)
    prompter = Prompter(config, describe_model(ModelConfig(model)).tokenizer, shots)
    lengths = [len(prompter.encode(problem)) for problem in problems]
    return [prompter.render(problem) for problem in problems], [problem.gold for problem in problems], lengths
