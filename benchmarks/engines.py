"""Each engine's way through a job. Run as a program, it does one job and writes what it measured."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks.workloads import Job

Step = dict[str, Any]  # seconds, sample, update, lengths
SEEN: list[dict[str, Any]] = []  # one entry for each call of the reward, and so for each step


def varied_reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs within every group, so that no engine can skip a pass. It also notes the step's lengths."""
    SEEN.append({"lengths": [len(ids) for ids in completion_ids], "at": time.perf_counter(), "rss": _rss()})
    return [zlib.crc32(f"{index}{text}".encode()) / 2**32 for index, text in enumerate(completions)]


def _rss() -> int:
    return psutil.Process().memory_info().rss


def tether_config(job: Job, folder: Path, *overrides: str) -> Any:
    from trainer.cli.compose import compose_jobs

    problems = folder / "problems.jsonl"
    rows = [{"problem": prompt, "answer": gold} for prompt, gold in zip(job.prompts, job.golds, strict=True)]
    problems.write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = [f"model.name={job.model}", "prompt=raw", f"hardware.precision={job.precision}"]
    own = [f"{key}={value}" for key, value in job.settings.items()]
    (config,) = compose_jobs([*common, *(override.format(problems=problems) for override in overrides), *own])
    config.output_dir = str(folder / "run")
    return config


def tether_train(job: Job, folder: Path) -> list[Step]:
    from trainer.commands import train

    config = tether_config(
        job,
        folder,
        *("method=grpo" if job.updates == 1 else "method=quatro", f"train.minibatches={job.updates}"),
        *("eval=none", "data.path={problems}", "reward.functions=[__main__.varied_reward]"),
        *(f"rollout.prompts={len(job.prompts)}", f"rollout.group_size={job.samples}"),
        *(f"rollout.max_new_tokens={job.new_tokens}", f"train.steps={job.steps}", "optim.lr=1e-6"),
        *("checkpoint.every=0", "checkpoint.final=false", f"adapter={'lora' if job.lora else 'none'}"),
    )
    train.run(config)
    rows = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    return [
        {**seen, "seconds": row["time/step"], "sample": row["time/step"] - row["time/update"]}
        for row, seen in zip(rows, SEEN, strict=True)
    ]


def tether_evaluate(job: Job, folder: Path) -> list[Step]:
    """The time includes grading, clustering and writing the samples, which the peers are spared."""
    from trainer.commands import evaluate

    sampling = f"eval.samples={job.samples}", f"eval.max_new_tokens={job.new_tokens}", "eval.temperature=1"
    evaluate.run(tether_config(job, folder, "command=evaluate", "eval.path={problems}", "eval.top_p=1", *sampling))
    scored = folder / "run" / "eval" / "step-0"
    seconds = json.loads((scored / "results.json").read_text())["seconds"]
    lengths = [json.loads(line)["tokens"] for line in (scored / "samples.jsonl").read_text().splitlines()]
    return [{"seconds": seconds, "sample": seconds, "lengths": lengths}]


def trl_train(job: Job, folder: Path) -> list[Step]:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from trainer.system.hardware import DTYPES

    starts, ends, threads = [], [], torch.get_num_threads()

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            starts.append(time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    settings: dict[str, Any] = {"per_device_train_batch_size": job.samples, "gradient_checkpointing": False}
    settings |= job.settings
    lengths, sends_weights = settings.pop("lengths", None), settings.pop("send_weights", True)
    passes = len(job.prompts) * job.samples // settings["per_device_train_batch_size"]
    if passes % job.updates:
        sys.exit(f"error: {passes} micro-batches do not make {job.updates} equal updates; lower their size")
    arguments = GRPOConfig(
        output_dir=str(folder),
        steps_per_generation=passes,
        gradient_accumulation_steps=passes // job.updates,
        num_generations=job.samples,
        max_completion_length=job.new_tokens,
        max_steps=job.steps * job.updates,
        learning_rate=1e-6,
        loss_type="grpo",
        # TRL has no QUATRO. Its nearest loss is GSPO's, which also has one ratio for a whole completion.
        importance_sampling_level="token" if job.updates == 1 else "sequence",
        bf16=job.precision == "bf16",
        fp16=job.precision == "fp16",
        model_init_kwargs={"dtype": DTYPES[job.precision] if job.lora else torch.float32, "use_kernels": False},
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        **settings,
    )
    trainer = GRPOTrainer(
        job.model,
        reward_funcs=varied_reward,
        args=arguments,
        train_dataset=Dataset.from_dict({"prompt": job.prompts}),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if job.lora else None,
        callbacks=[Clock()],
    )
    if lengths:
        _set_lengths(trainer.vllm_generation.llm, lengths)
    if not sends_weights:
        trainer.vllm_generation.sync_weights = lambda: None
    if torch.get_num_threads() != threads:
        sys.exit(f"error: vLLM left TRL {torch.get_num_threads()} threads of {threads}, so the times do not compare")
    trainer.train()
    return [
        {**seen, "seconds": end - start, "sample": seen["at"] - start}
        for start, end, seen in zip(starts[:: job.updates], ends[job.updates - 1 :: job.updates], SEEN, strict=True)
    ]


def trl_vllm_train(job: Job, folder: Path) -> list[Step]:
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    # On a CPU, vLLM would keep a core from its threads, and size its cache by the machine's memory.
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")
    return trl_train(job, folder)


def _set_lengths(engine: Any, lengths: list[int]) -> None:
    """TRL gives vLLM one limit for all requests, and a random model would run nearly all of them to it."""
    generate = engine.generate

    def generate_exactly(prompts: list[Any], sampling_params: Any, **options: Any) -> Any:
        each = [sampling_params.clone() for _ in prompts]
        for own, length in zip(each, lengths, strict=True):
            own.max_tokens, own.ignore_eos, own.stop_token_ids = length, True, []
        return generate(prompts, sampling_params=each, **options)

    engine.generate = generate_exactly


def tether_set_lengths(job: Job, folder: Path) -> list[Step]:
    from benchmarks.gpu import Bench
    from benchmarks.synthetic import REAL, SMALL, configure

    settings: dict[str, Any] = job.settings
    options = argparse.Namespace(**settings)
    config = configure(options, SMALL if options.tiny else REAL, Path(job.model))
    config.rollout.sampler = options.sampler
    bench = Bench(config)
    requests = bench.requests(job.prompts, options.lengths)
    steps = [bench.step(requests, len(requests)) for _ in range(job.steps)]
    return [{"seconds": step.sample + step.update, "sample": step.sample, "lengths": step.lengths} for step in steps]


def transformers_sample(job: Job, folder: Path) -> list[Step]:
    import torch
    import transformers

    from trainer.system.hardware import DTYPES

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = DTYPES[job.precision]
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype, use_kernels=False).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    stop = tokenizer.eos_token_id
    config = transformers.GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=job.new_tokens, eos_token_id=stop, pad_token_id=stop
    )
    prompts = [tokenizer.encode(prompt) for prompt in job.prompts]
    started, lengths = time.perf_counter(), []
    if job.engine == "generate_batch":
        batching = transformers.ContinuousBatchingConfig(**job.settings)
        outputs = model.generate_batch([prompt for prompt in prompts for _ in range(job.samples)], config, batching)
        lengths = [len(output.generated_tokens) for output in outputs.values()]
    else:
        for prompt in prompts:  # a problem a call needs no padding and no mask
            inputs = torch.tensor([prompt] * job.samples, device=device)
            rows = model.generate(inputs, generation_config=config, **job.settings)[:, len(prompt) :].tolist()
            lengths += [row.index(stop) + 1 if stop in row else len(row) for row in rows]
    seconds = time.perf_counter() - started
    assert len(lengths) == len(prompts) * job.samples and min(lengths) > 0, "some requests failed"
    return [{"seconds": seconds, "sample": seconds, "lengths": lengths}]


ENGINES: dict[str, Callable[[Job, Path], list[Step]]] = {
    "tether": tether_train,
    "tether_evaluate": tether_evaluate,
    "tether_set_lengths": tether_set_lengths,
    "trl": trl_train,
    "trl_vllm": trl_vllm_train,
    "generate": transformers_sample,
    "generate_batch": transformers_sample,
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    job = Job(**json.loads((folder / "job.json").read_text()))
    os.environ["WANDB_MODE"] = "disabled"
    if job.engine.startswith("tether") or job.settings.pop("tune_process", False):
        from trainer.system.process import tune_process

        tune_process()  # as `python -m trainer` does; a peer may have it too
    steps = ENGINES[job.engine](job, folder)

    import torch

    gpu_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None
    (folder / "measured.json").write_text(json.dumps({"steps": steps, "gpu_bytes": gpu_bytes}))
